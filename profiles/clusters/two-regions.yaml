# Fast GPUs at home, and cheaper ones behind a slow link. The prices are made up.
name: two-regions
nodes:
  - {name: h100, gpu: H100-SXM, gpus: 8, region: oregon, nic_gbps: 400, host_memory_gib: 2048, price_per_hour: 40}
  - {name: l40s, count: 2, gpu: L40S, gpus: 8, region: frankfurt, nic_gbps: 100, host_memory_gib: 1024, price_per_hour: 16}
links:
  - {between: [oregon, frankfurt], gbps: 1, latency_ms: 70}
