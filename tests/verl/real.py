"""verl's own environment, which `make test` sets up, and the programs in probes/ that run in it."""

import json
import os
import subprocess
from contextlib import contextmanager
from ctypes.util import find_library
from pathlib import Path

import pytest

PYTHON = Path(__file__).parents[2] / ".venv-verl/bin/python"
PROBES = Path(__file__).with_name("probes")

needs_verl = pytest.mark.skipif(
    not (PYTHON.parents[1] / ".installed").exists(), reason="needs .venv-verl, which `make test` sets up"
)
needs_vllm = [needs_verl, pytest.mark.skipif(not find_library("numa"), reason="vLLM needs libnuma")]


def variables(**more):
    """With tests/conftest.py's settings for Ray, these keep verl from contacting anything outside."""
    path = os.pathsep.join([str(PROBES), os.environ["PYTHONPATH"]])
    return os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path} | more


def run(*arguments, **more):
    command = [PYTHON, *arguments]
    return subprocess.run(command, env=variables(**more), capture_output=True, text=True, timeout=900)


def answer(probe, folder, *arguments, **more):
    """What the probe writes to the file that is its first argument."""
    done = run(PROBES / probe, folder / "answer.json", *arguments, **more)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "answer.json").read_text())


@contextmanager
def ray_for_verl(nodes):
    """The address of a private Ray whose workers run verl's Python. A node is its name, GPUs and CPUs."""
    command = [PYTHON, PROBES / "private_ray.py", json.dumps(nodes)]
    with subprocess.Popen(
        command, env=variables(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        address = process.stdout.readline().strip()
        assert address
        yield address
