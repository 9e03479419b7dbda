"""From a GPU's peaks to what it sustains."""

from typing import NamedTuple

from hetrl.catalog.gpus import Gpu
from hetrl.cost.constants import COPY_EFFICIENCY, FP32_SHARE, GIB, HOST_COPY_EFFICIENCY, MOST_RESERVE_SHARE
from hetrl.cost.fitted import Constants, for_architecture

WITH_FP8 = ("ada", "hopper", "blackwell", "cdna3", "cdna4")  # others widen FP8 weights as they read them


class Device(NamedTuple):
    """Rates are a second, and sizes are bytes."""

    flops: float
    fp8_flops: float  # of matrices in FP8
    memory_rate: float
    cache_rate: float
    host_rate: float
    host_speed: float  # at launching kernels, over that of the hosts in the published runs
    memory: float
    reserve: float
    gpu_type: str


def sustained(gpu: Gpu, precision: str, tf32: bool, constants: Constants) -> Device:
    bandwidth = gpu.memory_gbyte_s * 1e9 / (COPY_EFFICIENCY if "memory_gbyte_s" in gpu.measured else 1)
    flops = _flops(gpu, precision, tf32, bandwidth, constants)
    return Device(
        flops=flops,
        fp8_flops=flops * (constants["fp8_speedup"] if gpu.architecture in WITH_FP8 else 1),
        memory_rate=bandwidth * constants["memory_efficiency"],
        cache_rate=bandwidth * for_architecture(constants, "cache_efficiency", gpu.architecture),
        host_rate=gpu.host_gbyte_s * 1e9 * (1 if "host_gbyte_s" in gpu.measured else HOST_COPY_EFFICIENCY),
        host_speed=1e3 * constants["launch_seconds"] / gpu.layer_ms if gpu.layer_ms else 1.0,
        memory=gpu.memory_gib * GIB,
        reserve=min(constants["reserve_gib"], MOST_RESERVE_SHARE * gpu.memory_gib) * GIB,
        gpu_type=gpu.name,
    )


def _flops(gpu: Gpu, precision: str, tf32: bool, bandwidth: float, constants: Constants) -> float:
    """A measured rate has paid for its memory traffic already."""

    def reached(figure: str, peak: float, efficiency: float, widening: int = 1) -> float:
        if figure in gpu.measured:
            return peak * 1e12
        return 1 / (1e-12 / (peak * efficiency) + widening * constants["matmul_bytes_per_flop"] / bandwidth)

    efficiency = for_architecture(constants, "matmul_efficiency", gpu.architecture)
    if precision != "fp32" and not gpu.cpu:
        return reached("tflops", gpu.tflops, efficiency)
    if tf32 and gpu.bf16 and not gpu.cpu:  # the cards that have bf16 have TF32 too, at half of that peak
        return reached("tflops", gpu.tflops / 2, efficiency, 2)
    plain = gpu.fp32_tflops or gpu.tflops * (1 if gpu.cpu else FP32_SHARE)
    return reached("fp32_tflops", plain, constants["matmul_efficiency"], 2)
