import pytest

from hetrl.cost.evaluator import Evaluator
from hetrl.spec.load import load_cluster
from hetrl.verl.arranging import arrange, ranks_of, step_of
from hetrl.verl.checking import check
from hetrl.verl.pools import place
from hetrl.verl.reading import read_launch
from hetrl.verl.remedies import remedies

pytestmark = pytest.mark.usefixtures("no_comparison")

CLUSTER = load_cluster({"nodes": [{"name": "n", "gpu": "H100-SXM", "gpus": 8, "host_memory_gib": 2048}]})
BASE = """algorithm.adv_estimator=grpo data.train_batch_size=256 data.max_response_length=4096
A.model.path=Qwen/Qwen3-8B A.rollout.name=vllm A.rollout.n=4 A.rollout.tensor_model_parallel_size=4"""
FIXED = f"{BASE} A.rollout.log_prob_micro_batch_size_per_gpu=1"
CRITIC = "algorithm.adv_estimator=gae critic.model.path=Qwen/Qwen3-8B A.actor.use_dynamic_bsz=True"
START = "It would fit with "


@pytest.mark.parametrize(
    ("text", "needed"),
    [
        (f"{FIXED} A.actor.ppo_micro_batch_size_per_gpu=1 A.model.path=Qwen/Qwen2.5-72B", "strategy=fsdp2"),
        (f"{FIXED} A.actor.ppo_micro_batch_size=256", "ppo_micro_batch_size=null"),
        (f"{BASE} {CRITIC} +critic.ppo_infer_max_token_len_per_gpu=500000", "++critic.ppo_infer"),
    ],
    ids=["streamed", "old spelling", "added key"],
)
def test_a_remedy_works_when_it_is_appended(text, needed, tmp_path):
    def saved(words):
        (path := tmp_path / "launch").write_text(words.replace("A.", "actor_rollout_ref."))
        return str(path)

    launch, *_, settings = read_launch(saved(text))
    evaluator, placement = Evaluator(CLUSTER, launch.workload), place(launch.pools, CLUSTER, "bf16")
    step = step_of(evaluator, arrange(evaluator, launch, ranks_of(evaluator.topology, placement)))
    advice = remedies(evaluator, launch, placement, step, settings)
    found = [each.removeprefix(START) for each in advice if "GRPO" not in each]
    assert any(needed in each for each in found), found
    for remedy in found:
        assert check(CLUSTER, saved(f"{text} {remedy}"), (None, None), None).plan.estimate.fits == "yes"
