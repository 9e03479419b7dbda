"""What a layer keeps for its backward pass, as saved-tensor hooks see it, is what the cost model has."""

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoConfig

from hetrl.backends.registry import evaluator_for
from hetrl.backends.torch.engine.model_definition import ModelDefinition
from hetrl.backends.torch.engine.packing import ATTENTION, Packing
from hetrl.backends.torch.engine.parallel_state import parallel_states
from hetrl.backends.torch.engine.stage_module import StageModule
from hetrl.spec.engines import FEATURES
from hetrl.spec.load import load_cluster, load_workload
from hetrl.spec.plan import TaskPlan
from tests.cases import cluster, task, workload
from tests.tiny_runs import replica

# In the proportions of real models.
SIZES = {
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 768,
    "vocab_size": 64,
    "num_hidden_layers": 4,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 0,
}
MORE = {
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 96},
    "mistral": {"sliding_window": 9},
    "ministral": {"sliding_window": 9},
}
LENGTHS = [41, 30, 12, 5]


def saved_bytes(keys, layers, tp_size, recompute):
    """On the first GPU of a middle stage. TP's sums keep nothing, so one shard alone stands for them all."""
    gpus = [" ".join(f"a:{tp_size * stage + index}" for index in range(tp_size)) for stage in range(3)]
    stages = f"{gpus[0]}=1 | {gpus[1]}={layers} | {gpus[2]}={3 - layers}"
    ranks = {f"a:{index}": index for index in range(3 * tp_size)}
    parallel = parallel_states(TaskPlan(**task(replica(4, stages))), ranks)[tp_size]
    definition = ModelDefinition(AutoConfig.for_model(**keys), None, scores=False)
    stage, cpu = StageModule(definition, parallel, None, ATTENTION, torch.bfloat16), torch.device("cpu")
    stage.allocate(cpu, cpu)
    for parameter in stage.train().parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    if recompute:
        stage.recompute_layers()
    packing = Packing(
        [np.zeros(length, np.int32) for length in LENGTHS], [np.ones(1, bool)] * len(LENGTHS), None, cpu
    )
    inputs, saved = torch.randn(*packing.tokens.shape, 256, dtype=torch.bfloat16, requires_grad=True), set()

    def note(tensor):
        saved.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        stage(inputs, packing.rows, position_ids=packing.positions, packing=packing)
    saved -= {parameter.untyped_storage() for parameter in stage.parameters()}
    return sum(storage.nbytes() for storage in saved) / packing.tokens.numel()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tp_size", [1, 2, 4])
@pytest.mark.parametrize("model_type", FEATURES["torch"].model_types)
def test_a_layer_keeps_what_is_costed(model_type, tp_size, recompute):
    keys = SIZES | {"model_type": model_type} | MORE.get(model_type, {})
    one, two = (saved_bytes(keys, layers, tp_size, recompute) for layers in (1, 2))
    costs = evaluator_for(load_cluster(cluster(("a", 1))), load_workload(workload(actor=keys))).costs
    assert costs["actor_train"].kept_bytes(tp_size, recompute) == approx(two - one, rel=0.05)
