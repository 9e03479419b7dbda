import pytest

from hetrl.api.config import Config
from hetrl.api.runs import manager
from tests.api.fake_ray import fake_ray
from tests.api.serving import in_process


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Workers are slow to start, so a file's tests share a service."""
    with in_process(tmp_path_factory.mktemp("data"), workers=1, queue=2) as client:
        yield client


@pytest.fixture(scope="module")
def mock_ray():
    with pytest.MonkeyPatch.context() as patch, fake_ray() as ray:
        patch.setattr(manager, "POLL_SECONDS", 0.02)
        patch.setenv("LAB_TOKEN", "the-token-of-the-ray-cluster")
        yield ray


@pytest.fixture(scope="module")
def config(mock_ray):
    cluster = {"address": mock_ray.address, "runs_folder": "/shared/it's runs", "token_variable": "LAB_TOKEN"}
    return Config(
        ray_clusters={"lab": cluster | {"verl_python": "/opt/verl/bin/python"}},
        datasets={"gsm8k": "/shared/gsm8k.parquet"},
        reward_functions={"exact": "/shared/rewards.py:exact"},
        environments={"shell": "/shared/tools.py:step"},
        models={
            "Qwen/Qwen3-0.6B": "/shared/qwen",
            "Qwen/Qwen3-1.7B": "Qwen/Qwen3-1.7B",
            "mine": "/shared/mine",
        },
    )
