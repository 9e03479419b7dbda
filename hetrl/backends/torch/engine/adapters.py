"""LoRA: a pair of small matrices beside each of a layer's own, under the names that peft gives them.

Their product is added unscaled, which is peft's `lora_alpha` equal to the rank.
"""

from collections.abc import Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

DOWN, UP = "lora_A", "lora_B"


def add_adapters(layers: nn.Module, rank: int) -> None:
    for name, module in list(layers.named_modules()):
        if isinstance(module, nn.Linear) and name.endswith("_proj"):
            like: dict[str, Any] = {
                "bias": False,
                "dtype": module.weight.dtype,
                "device": module.weight.device,
            }
            module.add_module(DOWN, nn.Linear(module.in_features, rank, **like))
            module.add_module(UP, nn.Linear(rank, module.out_features, **like))
            module.forward = MethodType(_adapted, module)  # type: ignore[method-assign]


def is_adapter(name: str) -> bool:
    return name.endswith((f".{DOWN}.weight", f".{UP}.weight"))


def merge_adapters(tensors: Mapping[str, Tensor]) -> None:
    """Add the product of each pair among these whole tensors to its matrix."""
    for name, up in tensors.items():
        if (module := name.removesuffix(f".{UP}.weight")) != name:
            tensors[f"{module}.weight"].addmm_(up, tensors[f"{module}.{DOWN}.weight"])


def _adapted(module: Any, inputs: Tensor) -> Tensor:
    output: Tensor = linear(inputs, module.weight, module.bias) + module.lora_B(module.lora_A(inputs))
    return output
