"""A Ray actor that says what one node has. It takes no GPU, and imports neither PyTorch nor vLLM."""

import json
import socket
import time
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from threading import Thread
from typing import NamedTuple

import ray

from hetrl.launcher.environment import adopt_environment
from hetrl.nodes.fabric import rdma_kind

_WEIGHT_FILES = ("model.safetensors.index.json", "model.safetensors")
_GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/kfd"))
_CONNECT_SECONDS, _FOLDER_SECONDS = 10, 10


Revisions = Mapping[str, str | None]
"""Models by location, each with its commit where that is settled."""


class NodeFacts(NamedTuple):
    versions: Mapping[str, str | None]
    has_gpu_driver: bool
    rdma: str
    sees_folder: bool
    model_problems: Mapping[str, str | None]  # by location
    port: int  # on which it listens, for others to try


class NodeCheck:
    def __init__(self, environment: Mapping[str, str]) -> None:
        adopt_environment(environment)
        address = ray.util.get_node_ip_address()
        self._listener = socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
        Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            self._listener.accept()[0].close()

    def facts(self, marker: Path | None, models: Revisions) -> NodeFacts:
        deadline = time.monotonic() + _FOLDER_SECONDS
        while marker and not marker.exists() and time.monotonic() < deadline:  # shared storage may lag
            time.sleep(0.2)
        return node_facts(bool(marker and marker.exists()), models, self._listener.getsockname()[1])

    def reaches(self, address: tuple[str, int]) -> str | None:
        """Why it does not, or None."""
        try:
            socket.create_connection(address, _CONNECT_SECONDS).close()
        except OSError as error:
            return error.strerror or "no answer"
        return None


def node_facts(sees_folder: bool, models: Revisions, port: int = 0) -> NodeFacts:
    has_driver = any(map(Path.exists, _GPU_DRIVERS))
    problems = {location: model_problem(location, revision) for location, revision in models.items()}
    return NodeFacts(installed_versions(), has_driver, rdma_kind(), sees_folder, problems, port)


def installed_versions() -> dict[str, str | None]:
    """Without the label of a build, such as +cu128, in which nodes with other GPUs may differ."""

    def installed(package: str) -> str | None:
        try:
            return version(package).partition("+")[0]
        except PackageNotFoundError:
            return None

    return {package: installed(package) for package in ("hetrl", "torch", "transformers", "vllm")}


def model_problem(location: str, revision: str | None = None) -> str | None:
    """A hub model must be in this node's cache, or open to it."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if Path(location).is_absolute():
        remedy = "every node needs the model at this path"
        return None if _has_weights(Path(location)) else f"it lacks the safetensors of {location}; {remedy}"
    cached = (try_to_load_from_cache(location, name, revision=revision) for name in _WEIGHT_FILES)
    if any(isinstance(file, str) and _has_weights(Path(file).parent) for file in cached):
        return None
    for name in _WEIGHT_FILES:
        try:
            get_hf_file_metadata(hf_hub_url(location, name, revision=revision))
        except Exception as error:  # the hub's own, or those of its HTTP client
            reason = str(error).strip().partition("\n")[0]
        else:
            return None
    return f"it cannot download {location} ({reason}); set HF_TOKEN here, or put the model in its HF_HOME"


def _has_weights(folder: Path) -> bool:
    index, single = (folder / name for name in _WEIGHT_FILES)
    try:
        return all(
            (folder / name).exists() for name in set(json.loads(index.read_bytes())["weight_map"].values())
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return single.exists()
