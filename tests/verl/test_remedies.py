import pytest

from hetrl.backends.verl.checking import check
from hetrl.backends.verl.reading import read_launch
from hetrl.backends.verl.text.hints import Hints
from hetrl.spec.load import load_cluster

pytestmark = pytest.mark.usefixtures("no_comparison")

CLUSTER = load_cluster({"nodes": [{"name": "n", "gpu": "H100-SXM", "gpus": 8, "host_memory_gib": 2048}]})
BASE = """algorithm.adv_estimator=grpo data.train_batch_size=256 data.max_response_length=4096
A.model.path=Qwen/Qwen3-8B A.rollout.name=vllm A.rollout.n=4 A.rollout.tensor_model_parallel_size=4
A.rollout.max_model_len=4608"""
FIXED = f"{BASE} A.rollout.log_prob_micro_batch_size_per_gpu=1"
CRITIC = "algorithm.adv_estimator=gae critic.model.path=Qwen/Qwen3-8B A.actor.use_dynamic_bsz=True"
AT_CAPS = Hints(512, 4096)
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
    def checked(words):
        (path := tmp_path / "launch").write_text(words.replace("A.", "actor_rollout_ref."))
        return check(CLUSTER, read_launch(str(path), AT_CAPS), AT_CAPS).plan.estimate

    found = [each.removeprefix(START) for each in checked(text).warnings if each.startswith(START)]
    assert any(needed in each for each in found), found
    for remedy in (each for each in found if "GRPO" not in each):
        assert checked(f"{text} {remedy}").fits == "yes"
