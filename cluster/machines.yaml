# Your own Linux machines. Run `ray up cluster/machines.yaml` from the repository's root. docs/clusters.md has the steps.
# Each needs Debian or Ubuntu with the same Python, 3.11 or later; rsync; and an account with this key and sudo without a password.

# ---- Edit these ----
provider:
  head_ip: YOUR-HEAD
  worker_ips: [YOUR-WORKERS]
  type: local
auth:
  ssh_user: YOUR-USER
  ssh_private_key: ~/.ssh/YOUR-KEY  # Ray copies it to the head, so make one for this cluster alone.
initialization_commands:
  # A folder that every machine mounts, or a bucket.
  - echo 'export RAYDEBIAS_OUT=YOUR-SHARED-FOLDER' > ~/.raydebias-out

# ---- The rest works as it is ----
cluster_name: raydebias
auth_mode: token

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
    ~/raydebias-cluster/venv/bin/pip install 'ray[default]==2.61.0' torch==2.14.1 -e "$HOME/raydebias-cluster/code[aws,dicom,heic,xlsx]"
  - >-
    grep -q raydebias-cluster ~/.bashrc ||
    echo 'source ~/raydebias-cluster/venv/bin/activate; source ~/.raydebias-out' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # Ray's newer autoscaler counts the head as a worker here, and leaves one machine out.
  - >-
    ulimit -n 65536; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
