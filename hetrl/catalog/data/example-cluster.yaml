# 24 GPUs of three types in two regions. Copy this file and describe
# your own machines. A node needs only name, gpu and gpus. A plan
# lists the defaults that it took for the rest.
name: example
nodes:
  - name: a100
    gpu: A100-SXM-40GB     # any usual spelling: `hetrl show gpu`
    gpus: 8
    region: ohio           # not needed if all are in one place
    nic_gbps: 400          # its network, in gigabits a second
    host_memory_gib: 1152
    price_per_hour: 32.8   # for the whole node, in any currency

  - name: l40s
    count: 2               # two nodes alike: l40s-0 and l40s-1
    gpu: L40S
    gpus: 4                # in each node
    region: virginia
    nic_gbps: 100
    host_memory_gib: 384
    price_per_hour: 10.5

  - name: l4
    gpu: L4
    gpus: 8
    region: virginia
    nic_gbps: 100
    host_memory_gib: 768
    price_per_hour: 13.4

# All traffic between two regions shares gbps. Latency is one way.
links:
  - {between: [ohio, virginia], gbps: 5, latency_ms: 10}
