"""Where a model's weights are."""

from pathlib import Path

from hetrl.catalog.models import find_model
from hetrl.spec.workload import ModelSource


def model_location(source: ModelSource) -> str | None:
    """A hub id or a folder. A model that was given by its keys has neither."""
    if not isinstance(source, str):
        location = source.get("_name_or_path")
        return str(Path(location).parent) if location and Path(location).is_file() else location or None
    entry = find_model(source)
    return source if "/" in source or not entry else f"{entry.name.partition('/')[0]}/{source}"
