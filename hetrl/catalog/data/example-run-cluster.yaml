# Two small nodes for `make train`. The figures are roughly those
# of CPU cores, which stand in for the GPUs.
name: example-run
nodes:
  - name: fast
    gpu: fast-core
    gpus: 1
    region: here
    nic_gbps: 10
  - name: slow
    gpu: slow-core
    gpus: 1
    region: there
    nic_gbps: 10
links:
  - {between: [here, there], gbps: 10, latency_ms: 0.1}
gpu_types:
  fast-core: {tflops: 0.1, memory_gib: 2, memory_gbyte_s: 4}
  slow-core: {tflops: 0.05, memory_gib: 2, memory_gbyte_s: 2}
