#!/bin/bash
# Starts Ray on the allocation, and runs one search on it. What follows this file's name goes to `raydebias tune`:
#   sbatch --nodes=2 --cpus-per-task=8 --gpus-per-node=1 --time=4:00:00 cluster/slurm.sbatch --space meta_mixup
# Submit it with raydebias's environment active, from a folder that every node mounts. docs/clusters.md says more.
#SBATCH --job-name=raydebias
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

# Others may use these machines, so Ray takes a token, and ports that follow from the job's id.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
export HEAD_NAME=$SLURMD_NODENAME HEAD_PORT=$((20000 + SLURM_JOB_ID % 4000 * 3)) RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID
host=$(scontrol show node "$HEAD_NAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
HEAD_IP=$(getent ahostsv4 "$host" | awk 'NR == 1 {print $1}')
export HEAD_IP
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # Otherwise it holds the nodes for half a minute more.

start_ray() {
  local cpus=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
  local options=(--block --num-cpus="$cpus" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" --object-store-memory=$((cpus * 10 ** 8))
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
  mkdir -p -m 700 "$RAY_TMPDIR"
  trap 'rm -rf "$RAY_TMPDIR"' EXIT
  if [ "$SLURMD_NODENAME" = "$HEAD_NAME" ]; then
    # Unless its home has a cluster file, Ray's head asks the clouds' metadata addresses where it is.
    echo 'provider: {type: local}' >"$RAY_TMPDIR/ray_bootstrap_config.yaml"
    PYTHONUSERBASE=$(python -m site --user-base) XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} HOME=$RAY_TMPDIR \
      ray start --head --node-ip-address="$HEAD_IP" --port="$HEAD_PORT" "${options[@]}" \
      --dashboard-port=$((HEAD_PORT + 1)) --ray-client-server-port=$((HEAD_PORT + 2))
  else
    until (: >"/dev/tcp/$HEAD_IP/$HEAD_PORT") 2>/dev/null; do sleep 1; done
    ray start --address="$HEAD_IP:$HEAD_PORT" "${options[@]}"
  fi
}
export -f start_ray
# Slurm ends this step, and so Ray, when the script ends.
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} --kill-on-bad-exit bash -c start_ray >/dev/null &
ray_step=$!

until (: >"/dev/tcp/$HEAD_IP/$HEAD_PORT") 2>/dev/null &&
  [ "$(ray status --address="$HEAD_IP:$HEAD_PORT" 2>/dev/null | grep -c '^ 1 node_')" -ge "$SLURM_JOB_NUM_NODES" ]; do
  if ! kill -0 "$ray_step" 2>/dev/null || [ "$SECONDS" -gt 600 ]; then
    echo "Ray did not start on every node." >&2
    exit 1
  fi
  sleep 2
done

raydebias tune --address "$HEAD_IP:$HEAD_PORT" "$@" &
search=$!
# Two minutes before the time limit, the search stops and the job goes back into the queue.
# Ten times at most, since an epoch that outlasts the limit would start again for ever.
requeue() {
  kill "$search"
  wait "$search" && exit
  [ "${SLURM_RESTART_COUNT:-0}" -lt 10 ] && scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap requeue USR1
wait "$search"
