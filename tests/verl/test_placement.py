import base64
import json
import re
import zlib
from pathlib import Path

import pytest

from hetrl.errors import InputError
from hetrl.verl.hook import merged, pinning_variables
from hetrl.verl.placement import Group, decode, encode

PLACEMENT = {
    "trainer": (Group("h100-1", (0, 1)), Group("café, \"${x}\" 'y'\n", (2, 3))),
    "rollout": (Group("10.0.0.9", (0, 1, 2, 3)),),
    "reward": (Group("h100-1", (2,)),),
}


def packed(data):
    return "v1." + base64.urlsafe_b64encode(zlib.compress(json.dumps(data).encode())).decode().rstrip("=")


def test_any_node_name_comes_back_from_plain_letters():
    assert re.fullmatch(r"[\w.-]+", encode(PLACEMENT), re.ASCII)
    assert decode(encode(PLACEMENT)) == PLACEMENT


def test_the_first_format_is_still_read():
    assert decode((Path(__file__).parents[1] / "fixtures/placement-v1.txt").read_text()) == PLACEMENT


def test_5000_nodes_fit_in_one_argument():
    names = (f"ip-10-{index // 250}-0-{index % 250}.eu-west-1.compute.internal" for index in range(5000))
    assert len(encode({"trainer": tuple(Group(name, (0,)) for name in names)})) < 2**16


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a100-0:0",
        encode(PLACEMENT)[:-4],
        encode(PLACEMENT) + "AAAA",
        packed([]),
        packed({"rollout": [["a", [0]]]}),
        packed({"trainer": [["a", [0]]], "teacher": [["b", [0]]]}),
        packed({"trainer": []}),
        packed({"trainer": [["a", []]]}),
        packed({"trainer": [["a", ["0"]]]}),
        packed({"trainer": [["a", [0]]], "reward": [["a", [0]]]}),
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="HETRL_PLACEMENT: is not a whole placement"):
        decode(text)


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(InputError, match=r"format 2.*upgrade"):
        decode("v2.anything")


def test_other_external_modules_are_kept():
    variables = merged({"VERL_USE_EXTERNAL_MODULES": "mine"}, pinning_variables(PLACEMENT))
    assert variables["VERL_USE_EXTERNAL_MODULES"] == "mine,hetrl.verl.pinning"
    assert merged(variables, pinning_variables(PLACEMENT)) == variables
