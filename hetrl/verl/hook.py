"""The settings that make verl load `pinning`, and give it a placement."""

from collections.abc import Mapping

from hetrl.verl.placement import VARIABLE, Placement, encode

MODULE = "hetrl.verl.pinning"
MODULES_VARIABLE = "VERL_USE_EXTERNAL_MODULES"
WAIT_VARIABLE = "HETRL_WAIT_SECONDS"
LAUNCH_FOLDER_VARIABLE = "HETRL_LAUNCH_FOLDER"  # verl's actors work where Ray was started, not where verl was
RUN_ID_VARIABLE = "HETRL_RUN_ID"  # new at each start
VARIABLES_KEY = "ray_kwargs.ray_init.runtime_env.env_vars"

# Plans number GPUs as nvidia-smi does, whereas CUDA would put a mixed node's fastest first.
_PCI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def pinning_variables(placement: Placement) -> dict[str, str]:
    return {MODULES_VARIABLE: MODULE, VARIABLE: encode(placement), **_PCI_ORDER}


def pinning_overrides(placement: Placement) -> list[str]:
    """The pinning variables as overrides, since verl makes its pools in an actor with no shell variables."""
    return [f"+{VARIABLES_KEY}.{name}={value}" for name, value in pinning_variables(placement).items()]


def merged(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    """Merge two environments. The second wins, but the lists of external modules are joined."""
    variables = {**first, **second}
    if MODULES_VARIABLE in first and MODULES_VARIABLE in second:
        modules = f"{first[MODULES_VARIABLE]},{second[MODULES_VARIABLE]}".split(",")
        variables[MODULES_VARIABLE] = ",".join(dict.fromkeys(filter(None, modules)))
    return variables
