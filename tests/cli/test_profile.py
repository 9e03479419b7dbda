import json
from pathlib import Path

import pytest

from tests.profiler.printouts import RAY_NODES, iperf, nccl, ray_node, smi, topo


@pytest.fixture(autouse=True)
def _files(_folder):
    for name, text in {"gpus": smi(), "topo": topo(), "nccl": nccl(), "iperf": iperf(streams=1)}.items():
        Path(name).write_text(text)


def rows(out):
    return {row.split()[0]: row.split()[1:] for row in out.splitlines() if row}


def test_one_machines_files_make_a_cluster_that_plans(hetrl):
    code, out, err = hetrl("profile --from iperf nccl --from gpus topo -o out.yaml")
    assert code == 0
    assert rows(out)["box"][-3:] == ["*9.00", "*210", "~640"]
    assert rows(out)["A100-SXM-80GB"][:2] == ["312", "*80.0"]
    assert err.startswith("Warning: box, nic_gbps: 9 Gbit/s is only a lower bound")
    assert hetrl("plan out.yaml workload.json --solver uniform --evaluations 5").code == 0


def test_json_is_all_that_is_printed(hetrl):
    code, out, err = hetrl("profile --from gpus --node a --region ohio --json")
    assert (code, err) == (0, "")
    assert json.loads(out)["nodes"] == [{"name": "a", "gpu": "A100-SXM-80GB", "gpus": 4, "region": "ohio"}]


def test_a_spec_is_updated_in_place_and_old_warnings_are_not_repeated(hetrl):
    hetrl("profile --from gpus iperf --node [red]a --region ohio -o out.yaml")
    code, out, err = hetrl(
        "profile --from gpus iperf --into out.yaml -o out.yaml --node b --region oslo --link ohio oslo"
    )
    assert code == 0
    assert {"[red]a", "b"} <= rows(out).keys()
    assert rows(out)["ohio"] == ["and", "oslo", "*9.00", "*0.150"]
    assert [line.split(",")[0] for line in err.splitlines()[:-1]] == ["Warning: ohio and oslo"]
    assert '\n    - {of: b, source: "nvidia-smi: ' in Path("out.yaml").read_text()


def test_a_large_cluster_is_shown_in_short(hetrl):
    nodes = [ray_node(f"n{number}", number, gpus=1 + number % 16) for number in range(160)]
    Path("nodes").write_text(repr([*nodes, RAY_NODES[0] | {"NodeID": "head", "NodeManagerAddress": "h"}]))
    code, out, _ = hetrl("profile --from nodes")
    assert (code, out.splitlines()[0]) == (0, "161 nodes · 1,360 GPUs")
    assert rows(out)["n0"][:3] == ["and", "9", "more"]
    assert "and 5 more, which the spec lists" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give one of --ray"),
        ("--local --from gpus", "give one of --ray"),
        ("--local --node a", "--node: only goes with --from"),
        ("--local stray", "'stray' belongs to no option"),
        ("--local --wait soon", "--wait: expected a number"),
        ("--from gpus --wait 5", "--wait: only goes with --ray or --local"),
        ("--from gpus missing", "missing: cannot be read"),
        ("--from .", ".: is a folder; name the files"),
        ("--from gpus workload.json", "workload.json: holds no table"),
        ("--from gpus --into workload.json", "this is a workload"),
        ("--from topo gpus -o gpus", "gpus is an input"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(hetrl, arguments, message):
    code, out, err = hetrl(f"profile -o out.yaml {arguments}")
    assert (code, out, Path("out.yaml").exists()) == (2, "", False)
    assert message in err
