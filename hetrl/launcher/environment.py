"""The variables that go from `hetrl apply` to its workers. Ray's runtime_env would show a token to anyone."""

import os
from collections.abc import Mapping

_NAMES = ("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
_PREFIXES = ("NCCL_", "TORCH_NCCL_", "VLLM_")
_OF_THIS_NODE = ("VLLM_HOST_IP",)


def forwarded_environment() -> dict[str, str]:
    """With the hub's token, whether that is in HF_TOKEN or was saved by logging in."""
    from huggingface_hub import get_token  # it reads its variables on import, so workers must not

    names = (name for name in os.environ if name in _NAMES or name.startswith(_PREFIXES))
    found = {name: os.environ[name] for name in names if name not in _OF_THIS_NODE}
    return found | ({"HF_TOKEN": token} if (token := get_token()) else {})


def adopt_environment(forwarded: Mapping[str, str]) -> None:
    """What a node's Ray was started with wins. Call it before the hub's library is imported."""
    os.environ.update({**forwarded, **os.environ})
