"""What HetRL takes a model's shape to be."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Group
from rich.table import Column, Table

from hetrl.catalog.models import all_models, find_model
from hetrl.report.text import figure, grid, headings, line, paragraph
from hetrl.spec.model_source import load_model

_FIGURES = {
    "parameters": "Parameters",
    "active_parameters": "Active for a token",
    "encoder_parameters": "In its encoders",
    "layers": "Layers",
    "hidden": "Hidden size",
    "heads": "Attention heads",
    "kv_heads": "KV heads",
    "head_dim": "Head size",
    "experts": "Experts in a layer",
    "vocab": "Vocabulary",
    "context": "Context in tokens",
    "kv_bytes_per_token": "KV bytes a token",
    "state_bytes_per_sequence": "State bytes a sequence",
}


def model_facts(source: str | Mapping[str, Any]) -> dict[str, Any]:
    """The facts of what `resolve_model` returned."""
    model = load_model(source)
    entry = find_model(source) if isinstance(source, str) else None
    return {
        "name": entry.name if entry else model.name,
        **{key: getattr(model, key) for key in _FIGURES},
        "unmodelled": list(model.unmodelled),
        "source": entry.source if entry else "its config.json",
    }


def catalog_facts() -> list[dict[str, Any]]:
    return [model_facts(entry.name) for entry in all_models()]


def model_view(facts: Mapping[str, Any]) -> Group:
    table = grid(Column(), Column(justify="right"))
    for key, label in _FIGURES.items():
        if facts["experts" if key == "active_parameters" else key] != 0:
            table.add_row(line(label), line("unknown" if facts[key] is None else f"{facts[key]:,}", "cyan"))
    notes = [paragraph(f"Counted roughly or not at all: {part}", "yellow") for part in facts["unmodelled"]]
    source = paragraph(f"Source: {facts['source']}", "dim")
    return Group(paragraph(facts["name"], "bold"), table, *notes, source)


def model_list(models: Iterable[Mapping[str, Any]]) -> Table:
    table = grid(Column(), *(Column(justify="right") for _ in range(3)))
    table.add_row(*headings("Model", "Parameters", "Layers", "KV a token"))
    for facts in models:
        size, cache = figure(facts["parameters"] / 1e9), facts["kv_bytes_per_token"] / 1024
        table.add_row(*map(line, (facts["name"], f"{size} B", str(facts["layers"]), f"{cache:,.0f} KiB")))
    return table
