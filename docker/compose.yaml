# The service, a Ray head, and the two nodes of the trainable example, where CPUs stand in for GPUs.
name: hetrl

x-container: &container
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-ray-token: &ray-token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?make one with `openssl rand -hex 32`}

x-ray: &ray
  <<: *container
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: ray
    args:
      TORCH_INDEX: ${TORCH_INDEX-https://download.pytorch.org/whl/cpu}
  environment: *ray-token
  shm_size: 1gb  # for Ray's object store; Docker's default is 64 MB
  volumes:
    - runs:/runs
    - cache:/home/hetrl/.cache  # so that a hub model is downloaded once

x-after-head: &after-head
  head: {condition: service_healthy}

services:
  service:
    <<: *container
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: service
    command: [--config=/etc/hetrl/service.yaml]
    environment:
      <<: *ray-token
      HETRL_TOKEN: ${HETRL_TOKEN:?make one with `openssl rand -hex 32`}
    ports: ["127.0.0.1:${HETRL_PORT:-8000}:8000"]
    volumes:
      - data:/data
      - ./service.yaml:/etc/hetrl/service.yaml:ro
    stop_grace_period: 15s  # it may take 10 s, which is all that Docker's default allows
    depends_on: *after-head

  head:
    <<: *ray
    command:
      - --head
      - --include-dashboard=true  # so that the head fails if its Jobs API does
      - --dashboard-host=0.0.0.0
      - --num-cpus=0
      - --num-gpus=0
      - --object-store-memory=500000000

  fast:
    <<: *ray
    command:
      - --address=head:6379
      - --labels=hetrl/node=fast
      - --num-cpus=${WORKER_CPUS:-1}
      - --num-gpus=1
      - --object-store-memory=500000000
    depends_on: *after-head

  slow:
    <<: *ray
    command:
      - --address=head:6379
      - --labels=hetrl/node=slow
      - --num-cpus=${WORKER_CPUS:-1}
      - --num-gpus=1
      - --object-store-memory=500000000
    depends_on: *after-head

volumes:
  cache:
  data:
  runs:
