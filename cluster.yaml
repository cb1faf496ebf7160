# A Ray cluster on AWS: a CPU head, and CPU and spot GPU workers that scale from zero. See docs/clusters.md.
# Run `ray up cluster.yaml` in this directory. The project is copied to every node and installed there.
cluster_name: rerank-ray
max_workers: 6
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Ray's default security group admits SSH and the cluster's own nodes, and nothing else.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 0}  # kept free for the driver
    node_config:
      InstanceType: m7i.2xlarge
      # Ray's default image is too old for torch.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: {Name: rerank-ray-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: m7i.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: &role {Name: rerank-ray-worker}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge  # 4 x L40S, 48 GB each
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *role
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  # Not the whole checkout: `ray up` hashes every mounted file, even those in rsync_exclude, such as .venv and runs.
  ~/project/rerank_ray: ./rerank_ray
  ~/project/configs: ./configs
  ~/project/jobs: ./jobs
  ~/project/pyproject.toml: ./pyproject.toml
  ~/project/constraints.txt: ./constraints.txt
  ~/project/README.md: ./README.md
  # ~/.cache/huggingface/token: ~/.cache/huggingface/token  # for gated models; from `hf auth login`
  ~/.ray/auth_token: ~/.ray/auth_token  # from `ray get-auth-token --generate`
rsync_exclude: [__pycache__]

setup_commands:
  - python3 -m pip install --user --upgrade uv || pipx install uv
  - test -d ~/env || ~/.local/bin/uv venv --python 3.14 ~/env
  - cd ~/project && ~/.local/bin/uv pip install --python ~/env/bin/python --constraint constraints.txt --editable '.[s3]' boto3
  # At the top, since Ubuntu's .bashrc returns early in a shell that is not interactive.
  - grep -q RAY_AUTH_MODE ~/.bashrc || sed -i '1i export PATH=$HOME/env/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0' ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  # The dashboard takes jobs, so it listens on loopback: reach it through `ray dashboard cluster.yaml`.
  - ulimit -n 65536; cd ~/project && ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; cd ~/project && ray start --address=$RAY_HEAD_IP:6379
