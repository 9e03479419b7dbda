"""The constants that no measured row bears on, each with its evidence. `fitted.toml` has the others.

Figures that follow from counting, such as bytes a parameter, stand beside their formulas.
"""

from hetrl.cost.fitted import ERRORS

GIB = 2**30

# fp32 peak over 16-bit peak, where the catalog has no fp32 figure. An A100's ratio, the lowest known.
FP32_SHARE = 1 / 16
# All-reduce bus bandwidth over NVLink's one-way peak: 235 of 300 GB/s on eight A100s (stas00/ml-engineering).
FABRIC_EFFICIENCY = 0.78
# Share of the host link's peak that a GPU gets while its neighbours copy too. Assumed.
HOST_COPY_EFFICIENCY = 0.4
# Share of the memory's peak that the profiler's plain copy reaches. Assumed.
COPY_EFFICIENCY = 0.9
# Speed of linear attention's and Mamba's arithmetic over that of matrix products. They work in small chunks,
# and write a state for each. Assumed: only one measured step has such layers.
RECURRENCE_EFFICIENCY = 0.05
# One hop inside a node: a small all-reduce takes 7 to 33 us on 2 to 8 GPUs (aiconfigurator).
NODE_LATENCY_SECONDS = 2e-6
# The most of those hops in a small all-reduce, which goes between nodes along a tree and not round a ring.
MOST_NODE_HOPS = 8
# One hop between nodes of a region. Assumed.
REGION_LATENCY_SECONDS = 25e-6
# The same between NICs that are fast enough to be taken for RDMA: a tree's hop in NCCL's own tuning model.
RDMA_LATENCY_SECONDS, RDMA_GBPS = 5e-6, 200
# Parameters that Adam updates in a second on the host cores beside one GPU. Assumed.
HOST_ADAM_PARAMETERS_PER_SECOND = 0.3e9
# The error that is added for each way in which a plan is unlike every measurement. Assumed.
UNCHECKED_ERROR = 0.15
# The same for each part of a job that the model leaves out, or has no figure for. Assumed.
UNMODELLED_ERROR = 0.25

# A call to a stage of the torch engine, in layers' launches. transformers' mask and positions take one
# (0.15 to 0.2 ms, beside 0.17 to 0.21 for a layer); the engine's own inputs and messages are assumed to.
STAGE_LAUNCHES = 2.0
# Where CPUs stand in for GPUs. These were fitted to the times of tasks in earlier runs of solver/testbed.py,
# on an AMD EPYC: attention for one token is slow there, and gloo's messages take the core that computes.
ON_CPU = {
    "matmul_tile_rows": 24,
    "memory_efficiency": 0.6,
    "cache_efficiency": 0.2,
    "weight_move_layer_seconds": 0.004,
}
STAGE_LAUNCHES_ON_CPU = 6.0

# The torch engine moves weights and gradients about so many values at a time, and at most twice as many.
SLAB_VALUES = 2**26

# The share of bf16 weights that change in a step: 0.6% to 1.2% in NeMo-DCR's runs. A weight changes when
# its update crosses a rounding boundary, so at a higher learning rate the share is taken to grow with it.
CHANGED_SHARE, CHANGED_AT_LEARNING_RATE = 0.01, 1e-6
# Past this share, the torch engine sends whole values.
MOST_CHANGED_SHARE = 0.25
# Where weights reach rollout through host memory: the bytes a second that a thread compares and hashes,
# and its time to encode one change. Measured on an AMD EPYC, by solver/delta_size.py.
HASH_RATE, DELTA_CHANGE_SECONDS = 0.8e9, 1.3e-7
HASHING_THREADS = 8  # on each rollout node
# The share of a step that a delta sync must save to be chosen. Less is not worth its moving parts.
WORTH_A_DELTA = 0.02

# verl's default `update_weights_bucket_megabytes`.
VERL_BUCKET_BYTES = 2 * GIB

# The most of a GPU that the runtime's reserve is taken to be, so that tiny stand-in devices keep room.
MOST_RESERVE_SHARE = 0.15
# A peak above this share of a memory is within the model's error of not fitting.
SAFE_MEMORY_SHARE = 1 / (1 + ERRORS["memory"])

# What a cluster spec may leave out.
DEFAULT_NIC_GBPS = 25
DEFAULT_LINK_LATENCY_MS = 20
DEFAULT_HOST_MEMORY_PER_GPU_MEMORY = 2
