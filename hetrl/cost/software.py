"""What the engines that run a job do differently from one another."""

from typing import NamedTuple

from hetrl.spec.workload import Workload


class TrainingStack(NamedTuple):
    """An engine for forward passes and training."""

    kernels: str  # which `activation_passes` it has
    splits_residuals: bool = False  # tensor parallelism divides norms and residuals too
    fp32_gradients: bool = False
    fp32_scatter: bool = False  # sharded gradients are widened for their reduce-scatter
    stores_scores: bool = False  # attention is not fused, so it writes every score, masked or not
    blocking_sends: bool = False  # a stage waits while its activations travel
    overlaps_exchange: bool = False  # tensor parallel traffic runs behind the matmuls, in pieces
    tf32: bool = False  # fp32 matmuls run on tensor cores, where there are any
    older_attention: bool = False  # FlashAttention 2, which cannot use all of a Hopper or a Blackwell
    offloads_activations: bool = False  # what layers keep for the backward pass waits on the host


TRANSFORMERS = TrainingStack("transformers")
COMPILED = TrainingStack("fused", splits_residuals=True)
MEGATRON = TrainingStack("fused", splits_residuals=True, fp32_gradients=True)
MEGATRON_2021 = TrainingStack(
    "megatron_2021", fp32_gradients=True, stores_scores=True, blocking_sends=True, tf32=True
)


class Software(NamedTuple):
    trainer: TrainingStack = TRANSFORMERS
    generator: str = "vllm_in_rl"  # which `decode_layer_seconds` and `sampling_seconds` it has
    cuda_graphs: bool = True  # in decoding
    fp8_cache: bool = False  # where rollout is in FP8, so is its KV cache
    early_rocm: bool = False  # kernels for AMD's GPUs as they were until early 2025
    stage_launches: float = 0.0  # what a call to a stage takes on the host, counted in layers
    native: bool = False  # HetRL's own engine, whose memory is counted from its code
    on_cpu: bool = False  # which does in turn what a GPU and its host do at once
    pads: bool = False  # every sequence is scored and trained at the longest length
    driver: bool = False  # batches pass through one process
    in_turn: bool = False  # tasks never run side by side, apart from an async rollout
    shares_weights: bool = False  # a model is scored with its trainer's own weights, not with a copy
    reward_workers: int = 0  # that call the reward function beside rollout; with none, each replica does
    weight_sender: bool = False  # new weights leave the trainer's GPUs through one of them
    delta_bytes: float = 0.0  # that a delta sync sends for each changed weight; 0 if it has none
    delta_warning: str = ""  # for a plan that uses it
    sends_adapters: bool = True  # alone, even to a rollout that is asynchronous or in FP8
    streams_weights: bool = False  # without a barrier, they travel while rollout and training go on

    # The engine's name in the notes of an estimate, while no measurement on a GPU bears on its times.
    unmeasured: str = ""

    @property
    def own_vllm(self) -> bool:
        """Whether rollout is vLLM as HetRL's engine drives it."""
        return self.native and not self.on_cpu

    def merges_adapters(self, workload: Workload) -> bool:
        """Whether rollout gets whole weights, with the adapters added in."""
        is_remote = workload.mode == "async" or workload.rollout_precision == "fp8"
        return bool(workload.lora) and is_remote and not self.sends_adapters
