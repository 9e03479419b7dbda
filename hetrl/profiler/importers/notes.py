"""The `profile` block of a cluster that is being updated."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

from hetrl.profiler.importers.finding import Finding
from hetrl.spec.profile import Profile


class Notes:
    """A note starts with what it is about, as in `node-a, nic_gbps: `, so that a later one can replace it."""

    def __init__(self, earlier: Profile) -> None:
        readings = earlier.model_dump(mode="json", exclude_none=True)["readings"]
        self._earlier: list[dict[str, Any]] = readings
        self._readings: dict[tuple[str, str], list[dict[str, Any]]] = {}
        self._assumptions = _by_topic(earlier.assumptions)
        self._warnings = _by_topic(earlier.warnings)

    def record(self, of: str, finding: Finding) -> None:
        figures = {name: value for name, value in finding.figures.items() if value is not None}
        reading = {"of": of, "source": f"{finding.tool}: {finding.summary}", "figures": figures}
        if reading not in (alike := self._readings.setdefault((of, finding.tool), [])):
            alike.append(reading)

    def assume(self, of: str, key: str, text: str) -> None:
        self._assumptions[f"{of}, {key}"][f"{of}, {key}: {text}."] = None

    def warn(self, of: str, key: str, text: str) -> None:
        self._warnings[f"{of}, {key}"][f"{of}, {key}: {text}."] = None

    def is_assumed(self, of: str, key: str) -> bool:
        return f"{of}, {key}" in self._assumptions

    def forget(self, of: str, key: str) -> None:
        for notes in (self._assumptions, self._warnings):
            notes.pop(f"{of}, {key}", None)

    def data(self) -> dict[str, Any]:
        kept = [
            old for old in self._earlier if (old["of"], old["source"].split(": ")[0]) not in self._readings
        ]
        return {
            "readings": kept + [reading for alike in self._readings.values() for reading in alike],
            "assumptions": list(chain(*self._assumptions.values())),
            "warnings": list(chain(*self._warnings.values())),
        }


def _by_topic(notes: Iterable[str]) -> defaultdict[str, dict[str, None]]:
    topics: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for note in notes:
        topics[note.partition(": ")[0]][note] = None
    return topics
