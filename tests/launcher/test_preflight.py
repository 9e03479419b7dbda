"""What is wrong with a node is said before a GPU is reserved, with the node and a remedy."""

import socket
import tomllib
from pathlib import Path

import pytest

from hetrl.backends.torch.engine.weight_loader import weights_folder
from hetrl.launcher import training_inputs
from hetrl.launcher.node_check import NodeCheck, NodeFacts, installed_versions, model_problem
from hetrl.launcher.preflight import VLLM_RELEASES, node_problems, route_pairs
from hetrl.launcher.run_folder import RunFolder
from hetrl.nodes.fabric import rdma_kind
from hetrl.spec.load import load_training
from tests.cases import task
from tests.on_ray.plans import ALONE, SHAPES, workload
from tests.tiny_runs import replica, save_model, typed_plan

APART = task(replica(8, "b:0"), replica(7, "c:0"))


def facts(rdma="", sees_folder=True, has_gpu_driver=True, **versions):
    return NodeFacts(
        installed_versions() | {"vllm": "0.36.0"} | versions, has_gpu_driver, rdma, sees_folder, {}, 0
    )


def problems(tmp_path, rollout=APART, **nodes):
    plan = typed_plan(workload(tmp_path, "llama", "grpo"), rollout=rollout, others=ALONE)
    return list(node_problems(plan, dict.fromkeys("abc", facts()) | nodes, Path("/shared/run"), None))


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (facts(vllm=None), "c: rollout needs vLLM, and it has none; install hetrl[run,vllm] there"),
        (facts(vllm="0.37.1"), "c: rollout needs vLLM, and it has 0.37.1; install"),
        (facts(vllm="0.35.0"), "c: it has vLLM 0.35.0; install 0.36.0 there, as on b"),
        (facts(torch="2.1.0"), "c: it has torch 2.1.0; install 2."),
        (facts(hetrl="0.0.1"), "c: it has hetrl 0.0.1; install 0."),
        (facts(transformers=None), "c: it has no transformers; install 5."),
    ],
)
def test_each_fault_names_its_node_and_a_remedy(tmp_path, node, words):
    (found,) = problems(tmp_path, c=node)
    assert found.startswith(words)


def test_only_a_node_that_does_more_than_generate_must_see_the_folder(tmp_path):
    found = problems(tmp_path, a=facts(sees_folder=False), c=facts(sees_folder=False))
    assert found == ["a: it cannot see /shared/run; put -o on storage that all nodes share"]


def test_only_gpus_that_generate_need_vllm_and_equal_stages(tmp_path):
    assert problems(tmp_path, a=facts(vllm=None)) == []
    assert problems(tmp_path, SHAPES, **dict.fromkeys("abc", facts(has_gpu_driver=False, vllm=None))) == []
    assert problems(tmp_path, SHAPES) == [
        "rollout's replicas[0] has stages of 1 and 2 GPUs, and vLLM needs them equal; plan again"
    ]


def test_the_releases_that_are_checked_for_are_those_that_the_extra_installs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [
        f"vllm>=0.{VLLM_RELEASES.start},<0.{VLLM_RELEASES.stop}"
    ]


def test_a_route_is_tried_each_way_between_every_two_fabrics(tmp_path):
    plan = typed_plan(workload(tmp_path, "llama", "grpo"), others=ALONE)
    assert sorted(map("".join, route_pairs(plan, dict.fromkeys("abc", facts())))) == [
        "ab",
        "ac",
        "ba",
        "bc",
        "ca",
        "cb",
    ]


def test_a_port_that_is_shut_is_no_route():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert NodeCheck.reaches(None, address := listener.getsockname()) is None
    assert NodeCheck.reaches(None, address) == "Connection refused"


def test_a_hub_model_that_is_neither_cached_nor_open_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "it cannot download made-up/gated" in model_problem("made-up/gated")


def test_only_a_node_that_reads_a_model_needs_all_of_its_files(tmp_path):
    lacking = facts()._replace(model_problems={str(tmp_path / "actor"): "it lacks them"})
    assert problems(tmp_path, a=lacking, b=lacking) == ["a: it lacks them"]
    assert model_problem(str(tmp_path / "actor")) is None
    (tmp_path / "actor/model.safetensors.index.json").write_text(
        '{"weight_map": {"w": "model-1.safetensors"}}'
    )
    assert "it lacks the safetensors" in model_problem(str(tmp_path / "actor"))


def test_only_active_ports_make_an_rdma_network(tmp_path):
    for device, state, layer in [("mlx5_0", "4: ACTIVE", "InfiniBand"), ("mlx5_1", "1: DOWN", "Ethernet")]:
        (port := tmp_path / device / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "link_layer").write_text(f"{layer}\n")
    assert (rdma_kind(tmp_path), rdma_kind(tmp_path / "missing")) == ("InfiniBand", "")


def test_a_resumed_run_reads_the_commit_of_a_hub_model_that_it_began_with(tmp_path, monkeypatch):
    repository, old, new = tmp_path / "hub/models--made-up--tiny", "a" * 40, "b" * 40
    for seed, commit in enumerate([old, new]):
        save_model(repository / "snapshots" / commit, "llama", seed)
    (repository / "refs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (repository / "refs/main").write_text(old)
    job = typed_plan(workload(tmp_path, "llama", "grpo", reference="made-up/tiny"), others=ALONE).workload

    def reference_folder():
        folder = RunFolder(tmp_path / "run", job, training := load_training(job))
        inputs = training_inputs.prepare_inputs(job, training, [tmp_path], print, folder.revisions)
        with folder.opened(inputs.revisions), folder.new_checkpoint(folder.steps_saved + 1):
            return weights_folder(inputs.setup.definitions["reference"]).name

    assert reference_folder() == old
    (repository / "refs/main").write_text(new)
    assert reference_folder() == old
    (repository / "refs/main").unlink()  # as on a node that has only ever asked for the commit
    assert model_problem("made-up/tiny", old) is None
