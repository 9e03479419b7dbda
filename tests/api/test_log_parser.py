import pytest

from hetrl.api.runs.log_parser import parse_log
from hetrl.spec.metrics import STEP_MARK


def test_verls_steps_are_read_from_its_own_lines():
    line = "(pid=7) step:4 - critic/score/mean:np.float64(0.25) - timing_s/gen:7.5 - timing_s/step:9.0\n"
    [step], _, logs = parse_log(f"timing is everything\n\x1b[36m{line}")
    assert step.model_dump() == {"step": 4, "step_seconds": 9, "reward": 0.25, "task_seconds": {"gen": 7.5}}
    assert logs == f"timing is everything\n{line}"


@pytest.mark.parametrize(
    "record", ["", "[]", '{"step": 1}', '{"step": 1, "step_seconds": NaN, "task_seconds": {}}']
)
def test_what_only_looks_like_a_step_is_not_one(record):
    assert parse_log(f"\ud800\n{STEP_MARK}{record}\n").steps == []
