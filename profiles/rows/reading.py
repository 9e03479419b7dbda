"""Every row of a folder of tables as a case, or the reason why it is none."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hetrl import InputError
from rows.case import Case
from rows.facts import Facts
from rows.gains import Pair, find_pairs
from rows.generation import generation_case
from rows.rl_steps import early_rl_case, rl_case
from rows.table import BUNDLED, Row, SkipError, read_table
from rows.trainer_only import trainer_case
from rows.training import training_case
from rows.weight_sync import sync_case


class Reader(NamedTuple):
    file: str
    case: Callable[[Row, Facts], Case]
    memory: str = "memory"  # the name under which its peaks are scored


TABLES = {
    "training": Reader("training", training_case),
    "generation": Reader("generation", generation_case),
    "rl_steps": Reader("rl_steps", early_rl_case),
    "rl_steps_2026": Reader("2026/rl_steps", rl_case),
    "weight_sync": Reader("2026/weight_sync", sync_case),
    "trainer_only": Reader("2026/trainer_only", trainer_case, "trainer_memory"),
}
MEMORY_TABLES = tuple(dict.fromkeys(reader.memory for reader in TABLES.values()))


class Table(NamedTuple):
    cases: list[Case]
    skipped: list[tuple[Row, str]]


def read_cases(folder: Path) -> dict[str, Table]:
    facts = Facts(folder)
    tables = {name: Table([], []) for name in TABLES}
    for name, table in tables.items():
        for row in _rows(folder, TABLES[name].file):
            try:
                if row["grade"] != "C":
                    table.cases.append(TABLES[name].case(row, facts))
                elif name != "rl_steps_2026":  # where they are scored in pairs
                    raise SkipError("grade C: good only for comparing layouts")
            except (SkipError, InputError) as reason:
                table.skipped.append((row, str(reason)))
    return tables


def read_pairs(folder: Path) -> list[Pair]:
    return list(find_pairs(_rows(folder, TABLES["rl_steps_2026"].file), Facts(folder)))


def _rows(folder: Path, file: str) -> list[Row]:
    """A column that the table lacks is taken from the bundled row of the same id, if there is one."""
    bundled = {row["id"]: row.cells for row in read_table(BUNDLED, file) if row["id"]}
    return [
        Row({"id": f"{Path(file).name}:{line}", **bundled.get(row["id"], {}), **row.cells})
        for line, row in enumerate(read_table(folder, file), 2)
    ]
