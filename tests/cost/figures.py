"""The tests' model, counted by hand, and plans on which one resource is all that takes time."""

import hetrl
from hetrl.cost.fitted import FITTED
from hetrl.spec.regions import NETWORK_EFFICIENCY
from tests.cases import replica, task, workload

GIB = 2**30
SEQUENCES, PROMPT, RESPONSE = 256, 256, 256
TOKENS = SEQUENCES * (PROMPT + RESPONSE)

# Query and output, key and value for four heads of 128, three feed-forward matrices, two norms.
LAYER = 2 * 1024 * 1024 + 2 * 1024 * 512 + 3 * 1024 * 4096 + 2 * 1024
TABLE = 32000 * 1024
PARAMETERS = 8 * LAYER + 2 * TABLE
KV_BYTES = 8 * 2 * 512 * 2  # a token: layers, key and value, width, bytes

SLOW_ARITHMETIC = {"tflops": 0.01, "memory_gbyte_s": 100_000}
SLOW_MEMORY = {"tflops": 100_000, "memory_gbyte_s": 0.1}
FAST = {"tflops": 100_000, "memory_gbyte_s": 100_000}


def arithmetic_seconds(flops):
    return flops / (0.01e12 * FITTED["matmul_efficiency"])


def reading_seconds(size, efficiency="memory_efficiency"):
    return size / (0.1e9 * FITTED[efficiency])


def tiled(tokens):
    """What a product of so many rows pays, over what it needs."""
    return (1 + (FITTED["matmul_tile_rows"] / tokens) ** 2) ** 0.5


def sending_seconds(size, gbps):
    return size * 8 / (gbps * 1e9 * NETWORK_EFFICIENCY)


def attention_flops(context):
    """Scores and values for eight heads of 128 over each earlier token."""
    return 2 * 2 * 8 * 128 * context


def layer_flops(context, rows=512):
    """Two a parameter, and attention at its own efficiency. A micro-batch of one has 512 rows."""
    return 2 * LAYER * tiled(rows) + attention_flops(context) / FITTED["attention_efficiency"]


def trainer(sequences, *stages, **choices):
    return replica(sequences, *stages, **{"micro_batch": 1, "recompute": False, "sharding": "none"} | choices)


def estimate(cluster, tasks, **job):
    """Rollout and training are on the first GPU, resident, unless `tasks` has them."""
    first = f"{cluster['nodes'][0]['name']}:0"
    defaults = {
        "rollout": task(replica(SEQUENCES, first, micro_batch=SEQUENCES)),
        "actor_train": task(trainer(SEQUENCES, first)),
    }
    placed = {name: {"offload": False} | given for name, given in (defaults | tasks).items()}
    for name in placed.keys() & {"actor_train", "critic_train"}:
        placed[name].setdefault("optimizer_on_cpu", False)
    return hetrl.evaluate({"cluster": cluster, "workload": workload(**job), "tasks": placed}).estimate


def seconds(cluster, name, placed, **job):
    return estimate(cluster, {name: placed}, **job).tasks[name].seconds
