# A CPU head, and spot GPU workers from zero up. Run `ray up cluster/gcp.yaml` from the repository's root,
# after running cluster/gcp-setup.sh once. docs/clusters.md has the steps.
# `raydebias check cluster/gcp.yaml` names what is missing, and the most that an hour can cost.
# Quotas: 4 N2 CPUs, 12 preemptible L4 GPUs, 12 GPUs in all regions, and 112 preemptible CPUs. One GPU lets a search run.

# ---- Edit these, and YOUR-PROJECT in the workers' account below ----
initialization_commands:
  - echo 'export RAYDEBIAS_OUT=gs://YOUR-BUCKET/raydebias' > ~/.raydebias-out
max_workers: 6  # With each node type's own cap, this bounds the bill.
provider:
  project_id: YOUR-PROJECT
  region: us-central1
  availability_zone: us-central1-a
  disk_type: &disk_type zones/us-central1-a/diskTypes/pd-balanced  # In that zone. G2 machines take no pd-standard.
  # For on-demand workers, keep onHostMaintenance alone.
  market: &market {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}
  head_idle_minutes: 60  # Then the head powers off, and keeps its disk. 0 is never.
  # Each raydebias-price below is the dollars for an hour on demand in us-central1, with the disk and the address.
  prices_from: "2026-09"
  type: gcp
  cache_stopped_nodes: false  # Delete. A stopped node's disk is still billed.
available_node_types:
  one_gpu:
    node_config:
      serviceAccounts: &account
        - email: raydebias-worker@YOUR-PROJECT.iam.gserviceaccount.com
          # ---- The rest works as it is ----
          scopes: [https://www.googleapis.com/auth/devstorage.read_write]
      machineType: g2-standard-4  # A G2 machine type includes its L4 GPUs.
      scheduling: *market
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            diskType: *disk_type
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580
      networkInterfaces: &network
        - network: global/networks/raydebias  # From gcp-setup.sh. The default one opens SSH to everyone.
          accessConfigs: [{type: ONE_TO_ONE_NAT, name: External NAT}]
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    labels: {raydebias-price: "0.74", raydebias-gpus: "1"}
  four_gpus:
    node_config:
      serviceAccounts: *account
      machineType: g2-standard-48
      scheduling: *market
      disks: *disk
      networkInterfaces: *network
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    labels: {raydebias-price: "4.03", raydebias-gpus: "4"}  # By the second, work that a small node can do passes this kind over.
  head:
    node_config:
      machineType: n2-standard-4
      disks: *disk
      networkInterfaces: *network
    max_workers: 0
    resources: {CPU: 4}
    labels: {raydebias-price: "0.22"}
head_node_type: head

cluster_name: raydebias
auth_mode: token
auth: {ssh_user: ubuntu}
idle_timeout_minutes: 5
upscaling_speed: 10.0

file_mounts:
  ~/raydebias-cluster/code/raydebias: ./raydebias
  ~/raydebias-cluster/code/search_spaces: ./search_spaces
  ~/raydebias-cluster/code/pyproject.toml: ./pyproject.toml
  ~/raydebias-cluster/code/README.md: ./README.md
rsync_exclude: ["**/__pycache__"]

setup_commands:
  # A first boot runs apt too, and the timeout does not cover the lock that `update` takes.
  - for try in $(seq 60); do sudo apt-get update && break; sleep 10; done; sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv
  # The fixed torch keeps a worker that joins next month equal to the head.
  - >-
    python3 -m venv ~/raydebias-cluster/venv &&
    ~/raydebias-cluster/venv/bin/pip install 'ray[default]==2.61.0' torch==2.14.1 -e "$HOME/raydebias-cluster/code[gcp,dicom,heic,xlsx]"
  - >-
    grep -q raydebias-cluster ~/.bashrc ||
    echo 'source ~/raydebias-cluster/venv/bin/activate; source ~/.raydebias-out' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - nohup setsid python -m raydebias.launch.idle_head > ~/raydebias-cluster/idle.log 2>&1 < /dev/null & sleep 1
  - >-  # Also after a restart.
    (crontab -l | grep -v idle_head; echo "@reboot $(command -v python) -m raydebias.launch.idle_head") | crontab - || true
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
