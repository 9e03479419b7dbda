"""The GPUs that HetRL knows, each figure with its source."""

import difflib
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hetrl.catalog.gpu_names import Spelling, parse_spelling
from hetrl.errors import InputError

_DATA = Path(__file__).parent / "data" / "gpus.toml"
_FIGURES = ("tflops", "memory_gib", "memory_gbyte_s", "fp32_tflops", "link_gbyte_s", "host_gbyte_s")
_WITHOUT_BF16 = ("volta", "turing")
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Gpu:
    """One type of GPU. Rates are peaks, which no real job reaches, unless they are `measured`."""

    name: str
    tflops: float  # dense, 16-bit
    memory_gib: float  # as the driver reports it
    memory_gbyte_s: float
    fp32_tflops: float | None = None
    bf16: bool = True
    architecture: str = ""
    link: str = "pcie"  # how the GPUs of a node normally talk: nvlink, xgmi or pcie
    link_gbyte_s: float = 32  # one way
    host_gbyte_s: float = 32  # one way, to host memory
    layer_ms: float | None = None  # its host's time to launch one layer in the torch engine
    cpu: bool = False  # it stands in for a GPU
    sources: tuple[tuple[str, str], ...] = ()  # (figure, its source or the reason for assuming it)
    assumed: tuple[str, ...] = ()  # the figures that no source gives
    measured: tuple[str, ...] = ()  # those that a probe gave, of which the rates are sustained ones


@dataclass(frozen=True)
class _Card:
    """A GPU and what it may be called."""

    gpu: Gpu
    spelling: Spelling  # with every trait that the card has
    needs: frozenset[str]  # traits without which a name means the card's better-known sibling
    aliases: tuple[str, ...]

    def is_called(self, name: str) -> bool:
        name = name.lower()
        return any(
            name.startswith(alias[:-1]) if alias[-1] == "*" else name == alias for alias in self.aliases
        )

    def answers_to(self, typed: Spelling) -> bool:
        return typed.part == self.spelling.part and self.needs <= typed.traits <= self.spelling.traits


def all_gpus() -> tuple[Gpu, ...]:
    """Every GPU in the catalog."""
    return tuple(card.gpu for card in _cards())


def find_gpu(name: str) -> Gpu:
    """The one GPU that a person, a driver or a cloud means by `name`."""
    name = name.strip()
    if len(name) > _LONGEST_NAME:
        raise _unknown(name[:_LONGEST_NAME] + "...")
    typed = parse_spelling(name)
    matches = [card.gpu for card in _cards() if card.is_called(name)]
    matches = matches or [card.gpu for card in _cards() if card.answers_to(typed)]
    if not matches:
        raise _unknown(name)
    if len(matches) > 1:
        choices = ", ".join(gpu.name for gpu in matches)
        raise InputError(f"{name!r} could be several GPUs; choose one of {choices}")
    return matches[0]


def _unknown(name: str) -> InputError:
    nearest = ", ".join(_nearest(name)) or "a catalog name such as H100-SXM"
    return InputError(
        f"unknown GPU {name!r}; use {nearest}, "
        "or define it under gpu_types with its tflops, memory_gib and memory_gbyte_s"
    )


def _nearest(name: str) -> list[str]:
    typed = parse_spelling(name)
    parts = {card.spelling.part for card in _cards()}
    # "A100 MIG 1g.5gb" is far from every name letter by letter, yet it plainly contains one.
    contained = sorted((part for part in parts if part in typed.part), key=lambda part: (-len(part), part))
    close = contained[:1] + difflib.get_close_matches(typed.part, parts, cutoff=0.7)
    names = (card.gpu.name for part in close for card in _cards() if card.spelling.part == part)
    return list(dict.fromkeys(names))[:4]


@cache
def _cards() -> tuple[_Card, ...]:
    data = tomllib.loads(_DATA.read_text(encoding="utf-8"))
    return tuple(
        _Card(
            gpu=_read_gpu(name, entry, data["sources"], data["reasons"]),
            spelling=parse_spelling(f"{name} {entry['traits']}"),
            needs=frozenset(entry.get("needs", ())),
            aliases=(name.lower(), *entry.get("aliases", ())),
        )
        for name, entry in data["gpus"].items()
    )


def _read_gpu(name: str, entry: dict[str, Any], sources: dict[str, str], reasons: dict[str, str]) -> Gpu:
    memory_mib, memory_key = entry["memory_mib"]
    entry = entry | {"memory_gib": (memory_mib / 1024, memory_key)}
    figures = {figure: entry[figure] for figure in _FIGURES if figure in entry}
    texts = sources | reasons
    values: dict[str, Any] = {figure: float(value) for figure, (value, _) in figures.items()}
    return Gpu(
        name=name,
        bf16=entry["architecture"] not in _WITHOUT_BF16,
        architecture=entry["architecture"],
        link=entry["link"],
        sources=tuple((figure, texts[key]) for figure, (_, key) in figures.items()),
        assumed=tuple(figure for figure, (_, key) in figures.items() if key in reasons),
        **values,
    )
