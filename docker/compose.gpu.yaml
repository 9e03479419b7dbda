# An override of compose.yaml that gives each worker one NVIDIA GPU.

# The head has no GPU, and takes the same build, since every node must have the same versions.
x-cuda: &cuda
  target: ray-gpu

x-worker: &worker
  build: *cuda
  shm_size: 8gb  # NCCL's buffers go there too
  ulimits: {memlock: -1}  # NCCL pins memory

services:
  head:
    build: *cuda

  fast:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${FAST_GPU:-0}"], capabilities: [gpu]}

  slow:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${SLOW_GPU:-1}"], capabilities: [gpu]}
