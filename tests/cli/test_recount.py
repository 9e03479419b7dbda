import json
import shutil
from pathlib import Path

import pytest

from hetrl.api.runs.log_parser import parse_log

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"


@pytest.mark.parametrize(("saved", "wanted", "code"), [(2, 2, 0), (2, 0, 0), (2, 9, 4), (None, 0, 4)])
def test_a_folder_tells_its_steps_and_whether_the_run_had_finished(hetrl, saved, wanted, code):
    manifest = Path(shutil.copytree(RUN, "run"), "run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"model_step": saved}))
    result = hetrl(f"recount run --steps {wanted}")
    assert (result.code, [step.step for step in parse_log(result.err).steps][:2]) == (code, [1, 2])


def test_a_run_that_never_began_says_so(hetrl):
    result = hetrl("recount absent")
    assert (result.code, "before its first step" in result.err) == (4, True)
