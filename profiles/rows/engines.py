"""Which of the cost model's engines a table's name for one means."""

import re

from hetrl.cost import software


def trainer(name: str, note: str = "") -> software.TrainingStack:
    if re.search(r"Megatron-DeepSpeed|Megatron.* 202[012]", name):
        return software.MEGATRON_2021
    # The overlap is an option, taken to be on in Megatron-LM's own benchmarks and off in RL frameworks.
    overlaps = "Megatron-LM" in name or "traffic overlapped" in note
    if "Megatron" in name:
        return software.MEGATRON._replace(overlaps_exchange=overlaps)
    if "foundry" in name or re.search(r"(?<!not )compiled", note):
        return software.COMPILED._replace(overlaps_exchange=overlaps)
    return software.TRANSFORMERS


def generator(name: str) -> str:
    if "TensorRT" in name:
        return "trtllm"
    return "vllm_2024" if re.search(r"vLLM.*(2024|\b0\.[1-5]\b)", name) else "vllm"
