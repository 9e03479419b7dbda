"""What each framework and engine in the tables does, by its name. A row's own columns come first."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from hetrl.backends.verl.software import WITH_FSDP
from hetrl.cost.software import COMPILED, MEGATRON, MEGATRON_2021, TRANSFORMERS, Software, TrainingStack

_T = TypeVar("_T")


class Framework(NamedTuple):
    software: Software = Software(driver=True)
    family: str = ""  # of sources that share their clusters, and so are held out together
    batches_ahead: int = 0  # kept in flight, which sets the staleness where an async row does not say
    steps_ahead: int = 0  # beyond its `staleness`, where weights change under responses that go on
    barrier_at: str = ""  # a `schedule` that has a barrier all the same
    recomputes_when_streaming: bool = True  # old log-probabilities, in a `fully-async` run
    times_transfer: bool = False  # its weight syncs are timed on the network alone


_VERL = Framework(Software(driver=True, weight_sender=True, delta_bytes=WITH_FSDP.delta_bytes))

FRAMEWORKS = {
    "": Framework(),
    # Its staleness is a share of a batch, and above 0 lets a long response carry over.
    "verl": _VERL._replace(steps_ahead=1, barrier_at="async-1-step", recomputes_when_streaming=False),
    "verl V1": _VERL._replace(batches_ahead=1),  # its default num_warmup_batches
    "NeMo-RL": Framework(family="NeMo-RL", steps_ahead=1),
    "TRL": Framework(Software(streams_weights=True), recomputes_when_streaming=False),
    # The bytes for each changed weight follow from their published payloads.
    "NeMo-DCR": Framework(Software(delta_bytes=1.6)),
    "aurora": Framework(Software(delta_bytes=2.5), times_transfer=True),
}

TRAINERS: dict[str, TrainingStack] = {
    "": TRANSFORMERS,
    "FSDP": WITH_FSDP.trainer,
    "Megatron": MEGATRON,
    "Megatron-DeepSpeed": MEGATRON_2021,
    # The overlap is an option, which is on in Megatron-LM's own benchmarks and off in RL frameworks.
    "Megatron-LM": MEGATRON._replace(overlaps_exchange=True),
    "Megatron-LM 2021": MEGATRON_2021,
    "llm-foundry": COMPILED,
    "torchtitan": COMPILED,
}

GENERATORS = {
    "": Software(generator="vllm"),
    "vLLM (mid 2024)": Software(generator="vllm_2024", early_rocm=True),
    "TensorRT-LLM": Software(generator="trtllm", fp8_cache=True),
}


def named(table: Mapping[str, _T], name: str) -> _T:
    """The entry with the longest key that begins the name, which may go on with a version."""
    return table[max(filter(name.startswith, table), key=len)]
