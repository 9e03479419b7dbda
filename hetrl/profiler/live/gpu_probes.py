"""Probes of this process's one GPU, or of the CPU that stands in for it."""

import time
from collections.abc import Callable

import torch

from hetrl.cost.constants import GIB
from hetrl.profiler.live.host_probes import cpu_name
from hetrl.profiler.live.measurements import DeviceInfo, Figures, Sample, trial_rates

_TRIAL_SECONDS = 0.1  # long enough for a clock to settle, and for a CPU quota to bite
_MATRIX_SIZES = {"cuda": (1024, 2048, 4096, 8192), "cpu": (256, 512, 1024)}
_COPY_BYTES = {"cuda": 2**29, "cpu": 2**27}  # well over the largest cache
_LAYERS = 4


def device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def identify(threads: int) -> DeviceInfo:
    import transformers.models.llama.modeling_llama  # noqa: F401 - slow, so not while others are timed

    torch.set_num_threads(threads)
    if not torch.cuda.is_available():
        return DeviceInfo(cpu_name(), cuda=False, memory_gib=0.0, bf16=True)
    torch.cuda.set_device(0)
    memory = torch.cuda.mem_get_info()[1] / GIB
    return DeviceInfo(torch.cuda.get_device_name(), True, memory, _has_bf16())


def compute() -> Figures:
    """Measure matmuls, memory bandwidth and layer overhead. A CPU has no 16-bit figures."""
    kind, figures = device().type, {}
    sizes = _MATRIX_SIZES[kind]
    for size in sizes if kind == "cuda" else ():
        figures[f"tflops_{size}"] = _matmul_tflops(size, torch.bfloat16 if _has_bf16() else torch.float16)
    for size in sizes[:3]:
        figures[f"fp32_tflops_{size}"] = _matmul_tflops(size, torch.float32)
    source = torch.ones(_COPY_BYTES[kind] // 4, device=device())
    target = torch.empty_like(source)
    figures["memory_gbyte_s"] = _rate(
        2 * source.nbytes / 1e9, lambda: target.copy_(source)
    )  # read and written
    return figures | {"layer_ms": _layer_ms()}


def host_copy() -> Figures:
    source = torch.ones(_COPY_BYTES["cpu"] // 4, pin_memory=device().type == "cuda")
    target = torch.empty_like(source, device=device())
    return {"host_gbyte_s": _rate(source.nbytes / 1e9, lambda: target.copy_(source, non_blocking=True))}


def _has_bf16() -> bool:
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def _matmul_tflops(size: int, dtype: torch.dtype) -> Sample:
    """Time a matmul on random values, since a GPU runs cooler, and so faster, on zeros."""
    left, right, product = torch.randn(3, size, size, device=device(), dtype=dtype)
    return _rate(2 * size**3 / 1e12, lambda: torch.mm(left, right.T, out=product))


@torch.no_grad()
def _layer_ms() -> Sample:
    """Time the launch overhead of one layer, on a model too small for its kernels to matter."""
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "num_attention_heads": 2}
    with device():
        model = LlamaModel(LlamaConfig.from_dict(sizes | {"num_hidden_layers": _LAYERS})).eval()
        tokens = torch.zeros(1, 1, dtype=torch.long)
    return Sample.of([1e3 / rate / _LAYERS for rate in _calls_a_second(lambda: model(tokens))])


def _rate(amount: float, action: Callable[[], object]) -> Sample:
    return Sample.of([amount * rate for rate in _calls_a_second(action)])


def _calls_a_second(action: Callable[[], object]) -> list[float]:
    def timed(repeats: int) -> float:
        synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            action()
        synchronize()
        return time.perf_counter() - began

    return trial_rates(timed, 1, _TRIAL_SECONDS)
