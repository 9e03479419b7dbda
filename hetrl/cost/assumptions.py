"""What an estimate rests on that the specs did not say."""

from collections.abc import Iterable, Iterator

from hetrl.cost import constants
from hetrl.cost.device import WITH_FP8
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.topology import Topology, can_run, gpu_link_gbyte_s
from hetrl.spec.foreign import foreign_needs
from hetrl.spec.workload import Workload

_SHOWN = 3


def assumptions(evaluator: Evaluator) -> Iterator[str]:
    topology, workload = evaluator.topology, evaluator.workload
    corrections = topology.cluster.corrections
    if corrections and corrections.model_dump(exclude_defaults=True):
        yield "Times are scaled by the cluster's corrections."
    else:
        yield "Times are fitted to published runs with vLLM and FSDP or Megatron, not to this cluster."
        if engine := evaluator.software.unmeasured:
            yield f"The {engine} engine has not been measured on a GPU; `hetrl calibrate` reads a run of it."
    yield from (f"`hetrl apply` cannot run this: {problem}." for problem in foreign_needs(workload))
    yield from _about_gpus(topology, workload)
    yield from _about_nodes(topology)
    if any(link.latency_ms is None for link in topology.cluster.links):
        yield f"Links with no latency_ms have {constants.DEFAULT_LINK_LATENCY_MS} ms."
    yield from _about_job(evaluator)


def _about_job(evaluator: Evaluator) -> Iterator[str]:
    workload, software, actor = evaluator.workload, evaluator.software, evaluator.costs["actor_train"]
    corrections = evaluator.topology.cluster.corrections
    if workload.response.mean < workload.response.max:
        yield f"Every rollout replica may draw a response of the full {workload.response.max:,} tokens."
    if workload.reward_seconds:
        callers = f"{software.reward_workers} workers" if software.reward_workers else "each rollout replica"
        yield f"The reward function is called by {callers}, each with one response at a time."
    elif "reward" not in workload.models and not (corrections and corrections.other_seconds is not None):
        yield "The reward function takes no time; reward_seconds can say otherwise."
    if workload.turns and workload.turns.max > 1 and not workload.tool_seconds:
        yield "Tools take no time; tool_seconds can say otherwise."
    if actor.model.encoder and workload.image_tokens is None:
        yield "Prompts have no images for the vision encoder; image_tokens can say otherwise."
    if workload.lora:
        size = actor.trained_share * actor.model.parameters * actor.value_bytes / constants.GIB
        yield f"The adapters have {size:.2g} GiB, and only the trainer's copy of them is counted."
    if workload.tool_tokens and workload.completion == workload.response:
        yield "tool_tokens come between turns, and there is one; turns can say otherwise."
    if workload.longest_tokens > (actor.model.context or workload.longest_tokens):
        lengths = f"{actor.model.context:,} tokens to the longest sequence's {workload.longest_tokens:,}"
        yield f"The model's context has been extended from {lengths}."


def _about_gpus(topology: Topology, workload: Workload) -> Iterator[str]:
    gpus = [gpu for machine in topology.cluster.machines for gpu in machine.gpus]
    if unable := [gpu.name for gpu in gpus if not can_run(gpu, workload.precision)]:
        yield f"{len(unable)} GPUs are left out because they lack bf16: {_some(unable)}."
    kinds = [gpu for gpu in dict.fromkeys(gpus) if can_run(gpu, workload.precision)]
    if stand_ins := [gpu.name for gpu in kinds if gpu.cpu]:
        remedy = "" if workload.precision == "fp32" else " They compute in fp32, and so need more memory."
        yield f"CPUs stand in for GPUs: {_some(stand_ins)}.{remedy}"
    if workload.rollout_precision == "fp8" and (
        without := [gpu.name for gpu in kinds if gpu.architecture not in WITH_FP8]
    ):
        yield f"FP8 only saves memory on {_some(without)}, and vLLM needs Ampere or later even for that."
    figures = ("tflops", "memory_gib", "memory_gbyte_s")
    if guessed := [f"{figure} of {gpu.name}" for gpu in kinds for figure in gpu.assumed if figure in figures]:
        yield f"The catalog has no source for {_some(guessed)}; gpu_types can set them."
    if workload.precision == "fp32" and (
        unknown := [gpu.name for gpu in kinds if not (gpu.fp32_tflops or gpu.cpu)]
    ):
        yield f"fp32 runs at 1/{1 / constants.FP32_SHARE:.0f} of the 16-bit peak on {_some(unknown)}."


def _about_nodes(topology: Topology) -> Iterator[str]:
    machines = topology.machines
    if len(machines) > 1 and any(machine.nic_gbps is None for machine in machines):
        yield f"Nodes with no nic_gbps have {constants.DEFAULT_NIC_GBPS} Gbit/s."
    unset = [machine for machine in machines if machine.gpu_link_gbyte_s is None]
    if links := [f"{gpu_link_gbyte_s(machine):.0f} for {machine.gpus[0].name}" for machine in unset]:
        yield f"gpu_link_gbyte_s, where not given, is {_some(links)}."
    if any(machine.host_memory_gib is None for machine in machines):
        times = constants.DEFAULT_HOST_MEMORY_PER_GPU_MEMORY
        yield f"Nodes with no host_memory_gib have {times} times their GPU memory."


def _some(items: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(items))
    more = len(distinct) - _SHOWN
    return ", ".join(distinct[:_SHOWN]) + (f" and {more} more" if more > 0 else "")
