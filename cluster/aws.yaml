# A CPU head, and spot GPU workers from zero up. Run `ray up cluster/aws.yaml` from the repository's root,
# after deploying cluster/aws-setup.yaml once. docs/clusters.md has the steps.
# `raydebias check cluster/aws.yaml` names what is missing, and the most that an hour can cost.
# Quotas, in vCPUs: 4 on demand for standard instances, and 112 for spot G and VT instances. 4 of those let a search run.

# ---- Edit these ----
initialization_commands:
  - echo 'export RAYDEBIAS_OUT=s3://YOUR-BUCKET/raydebias' > ~/.raydebias-out
cluster_name: raydebias  # The stack's name too. For another, also change the two IamInstanceProfile names.
max_workers: 6  # With each node type's own cap, this bounds the bill.
provider:
  region: us-west-2
  market: &market {MarketType: spot}  # For on-demand workers, put {} after &market.
  head_idle_minutes: 60  # Then the head powers off, and keeps its disk. 0 is never.
  # Each raydebias-price below is the dollars for an hour on demand in us-west-2, with the disk and the address.
  prices_from: "2025-11"
  type: aws
  cache_stopped_nodes: false  # Terminate. A stopped node's disk is still billed.
available_node_types:
  head:
    node_config:
      # The stack's outputs. Given no ids, Ray may pick another network and open SSH to everyone there.
      SecurityGroupIds: &firewall [YOUR-SECURITY-GROUP]
      SubnetIds: &subnets [YOUR-SUBNETS]
      # ---- The rest works as it is ----
      InstanceType: m7i.xlarge
      # The newest Deep Learning Base image, with NVIDIA's driver, in whichever region this is.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: raydebias-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
    max_workers: 0
    resources: {CPU: 4}
    labels: {raydebias-price: "0.23"}
  one_gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    labels: {raydebias-price: "0.83", raydebias-gpus: "1"}
    node_config:
      InstanceType: g6.xlarge
      SecurityGroupIds: *firewall
      SubnetIds: *subnets
      ImageId: *image
      IamInstanceProfile: {Name: raydebias-worker}
      InstanceMarketOptions: *market
      BlockDeviceMappings: *disk
  four_gpus:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    labels: {raydebias-price: "4.63", raydebias-gpus: "4"}  # By the second, work that a small node can do passes this kind over.
    node_config:
      InstanceType: g6.12xlarge
      SecurityGroupIds: *firewall
      SubnetIds: *subnets
      ImageId: *image
      IamInstanceProfile: {Name: raydebias-worker}
      InstanceMarketOptions: *market
      BlockDeviceMappings: *disk
head_node_type: head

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
    ~/raydebias-cluster/venv/bin/pip install 'ray[default]==2.61.0' torch==2.14.1 -e "$HOME/raydebias-cluster/code[aws,dicom,heic,xlsx]"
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
