"""A cluster's own GPU types, laid over the catalog."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from hetrl.catalog.gpus import Gpu, find_gpu
from hetrl.errors import InputError
from hetrl.spec.base import Spec
from hetrl.spec.fields import Flag, Name, number, some_of
from hetrl.spec.wording import field_path, nearest, show, within

_MAIN_FIGURES = ("tflops", "memory_gib", "memory_gbyte_s")
_DEFAULTED_FIGURES = ("link_gbyte_s", "host_gbyte_s", "bf16")
_MEASURABLE = (*_MAIN_FIGURES, "fp32_tflops", "host_gbyte_s", "layer_ms")
_SOURCE = "the cluster's gpu_types"

Figure = Annotated[float, number(1e-6, 1e9)]


class GpuType(Spec):
    """A new type of GPU, or measured figures for one in the catalog."""

    like: Name | None = None
    tflops: Figure | None = None
    fp32_tflops: Figure | None = None
    memory_gib: Figure | None = None
    memory_gbyte_s: Figure | None = None
    host_gbyte_s: Figure | None = None
    layer_ms: Figure | None = None
    bf16: Flag | None = None
    cpu: Flag | None = None
    measured: Annotated[tuple[str, ...], some_of(*_MEASURABLE)] | None = None


class GpuFinder:
    """Looks names up in a cluster's `gpu_types`, then in the catalog."""

    def __init__(self, types: Mapping[str, GpuType]) -> None:
        self._keys = list(types)
        self._own: dict[str, Gpu] = {}
        self._found: dict[str, Gpu] = {}
        for key, entry in types.items():
            with within(field_path("gpu_types", key)):
                gpu = _define(key, entry)
                if gpu.name.casefold() in self._own:
                    raise InputError(f"an earlier entry also describes {gpu.name}; merge the two")
            self._own[gpu.name.casefold()] = gpu

    def find(self, name: str) -> Gpu:
        if name not in self._found:
            self._found[name] = self._own.get(name.casefold()) or self._from_catalog(name)
        return self._found[name]

    def _from_catalog(self, name: str) -> Gpu:
        try:
            card = find_gpu(name)
        except InputError as error:
            if key := nearest(name, self._keys, cutoff=0.75):
                raise InputError(
                    f"unknown GPU {show(name)}; did you mean {show(key)}, of gpu_types?"
                ) from None
            raise InputError(error.problem) from None
        return self._own.get(card.name.casefold(), card)


def _define(key: str, entry: GpuType) -> Gpu:
    figures = entry.model_dump(exclude={"like", "measured"}, exclude_none=True)
    base = _base(key, entry)
    kept = tuple((figure, source) for figure, source in base.sources if figure not in figures)
    return replace(
        base,
        **figures,
        sources=kept + tuple((figure, _SOURCE) for figure in figures),
        assumed=tuple(figure for figure in base.assumed if figure not in figures),
        measured=tuple(figure for figure in entry.measured or () if figure in figures),
    )


def _base(key: str, entry: GpuType) -> Gpu:
    """The GPU whose figures an entry changes."""
    card = _card(key)
    if entry.like is not None:
        try:
            return replace(find_gpu(entry.like), name=card.name if card else key)
        except InputError as error:
            raise InputError(error.problem, "like") from None
    if card:
        return card
    main = {figure: getattr(entry, figure) for figure in _MAIN_FIGURES}
    if missing := [figure for figure, value in main.items() if value is None]:
        remedy = f"add {' and '.join(missing)}, or `like` with a catalog name"
        raise InputError(f"{show(key)} is not one GPU of the catalog, so it is a new type; {remedy}")
    return Gpu(name=key, **main, assumed=_DEFAULTED_FIGURES)


def _card(name: str) -> Gpu | None:
    try:
        return find_gpu(name)
    except InputError:
        return None
