# What a lab has gathered over the years, on one 25-gigabit network.
name: lab
nodes:
  - name: a100
    gpu: A100-SXM-80GB
    gpus: 4
    nic_gbps: 25
    host_memory_gib: 512

  - name: a6000
    gpu: RTX A6000
    gpus: 4
    nic_gbps: 25
    host_memory_gib: 256

  - name: desk
    count: 2
    gpu: RTX 4090
    gpus: 2
    nic_gbps: 25
    host_memory_gib: 128
