"""`check` and `plan --verl` on every script under a folder, on the GPUs that each one asks for."""

import argparse
import json
import re
import subprocess
import tempfile
import tomllib
from collections import Counter
from pathlib import Path
from statistics import median
from typing import NamedTuple

import hetrl
from hetrl.backends.verl.changes import is_listed
from hetrl.backends.verl.checking import check
from hetrl.backends.verl.export import export
from hetrl.backends.verl.reading import ParsedLaunch, read_launch
from hetrl.backends.verl.text.hints import Hints
from hetrl.backends.verl.text.placeholders import readable
from hetrl.errors import HetRLError, InputError, NoFitError
from hetrl.spec.cluster import Cluster
from hetrl.spec.load import load_cluster

COMPOSER = Path(__file__).parents[1] / "tests/verl/probes/configs.py"
# By a word in the script's name. Any other gets 80 GB cards.
HARDWARE = {"h20": "H20-96GB", "96gb": "H20-96GB", "h800": "H800", "a100": "A100-SXM-80GB", "gb200": "B200"}


class Row(NamedTuple):
    verdict: str
    reason: str = ""
    plan: str = ""
    gain: float | None = None  # the launch's predicted step over its plan's
    overrides: list[str] | None = None  # where verl's own config can judge them


def cluster_for(script: Path, reading: ParsedLaunch) -> Cluster:
    words = re.split(r"[^a-z0-9]+", script.stem.lower())
    gpu = next((gpu for word, gpu in HARDWARE.items() if word in words), "H100-SXM")
    like = {"gpu": gpu, "nic_gbps": 1600, "host_memory_gib": 2048}
    pools = reading.launch.pools.items()
    return load_cluster(
        {"nodes": [like | {"name": n, "gpus": p.group_size, "count": p.groups} for n, p in pools]}
    )


def measure(script: Path, hints: Hints, seconds: float) -> Row:
    try:
        reading = read_launch(str(script), hints)
        cluster = cluster_for(script, reading)
    except InputError as error:
        if "no command that starts verl" in error.problem:
            return Row("no launch")
        return Row("model not described" if "model, with a catalog" in str(error) else "not read", str(error))
    words = None if reading.settings.unread_config else list(map(readable, reading.arguments.words))
    try:
        verdict = check(cluster, reading, hints)
    except HetRLError as error:
        kind = "refused" if reading.notes.refused else "layout refused"
        row = Row(kind if isinstance(error, NoFitError) else "not read", str(error))
    else:
        assert verdict.plan.estimate
        reading, fits = verdict.reading, verdict.plan.estimate.fits != "no"
        row = Row("fits at shorter means" if verdict.shortened else "fits" if fits else "out of memory")
        row = row._replace(reason="" if row.verdict == "fits" else verdict.plan.estimate.warnings[0])
        if reading.notes.refused:
            row = Row("refused", "\n".join([*reading.notes.refused, f"Once it starts: {row.verdict}"]))
    return Row(*row[:2], *planned(cluster, reading, seconds), words)


def planned(cluster: Cluster, reading: ParsedLaunch, seconds: float) -> tuple[str, float | None]:
    try:
        plan = hetrl.plan(cluster, verl=reading, time_limit_seconds=seconds)
    except HetRLError as error:
        return f"no plan: {error}", None
    assert plan.launch and plan.estimate  # noqa: PT018
    assert all(is_listed(change.key) for change in plan.launch.changes)
    try:
        _ = export(plan).script
    except InputError as error:
        return f"not exported: {error}", None
    before = plan.launch.step_seconds
    outcome = "mended" if before is None else "faster" if plan.launch.changes else "unchanged"
    return outcome, before and before / plan.estimate.step_seconds


def composed(python: str, rows: dict[str, Row]) -> dict[str, str]:
    """What verl's own Hydra config and `validate_config` have against each launch."""
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "asked.json"), Path(folder, "answered.json")
        asked.write_text(json.dumps({name: row.overrides for name, row in rows.items() if row.overrides}))
        subprocess.run([python, COMPOSER, answered, asked], check=True, capture_output=True)
        return {name: one.get("error", "") for name, one in json.loads(answered.read_text()).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shapes", type=Path, help="a TOML file, as verl_examples.toml is")
    parser.add_argument("--seconds", type=float, default=10, help="for each search")
    parser.add_argument("--verl", metavar="PYTHON", help="that has verl, to confirm refusals with")
    options, rows = parser.parse_args(), {}
    shapes = tomllib.loads(options.shapes.read_text()) if options.shapes else {}
    for script in sorted(options.folder.rglob("*.sh")):
        given: dict[str, str] = next((own for pattern, own in shapes.items() if script.match(pattern)), {})
        row = rows[str(script)] = measure(script, Hints(**given), options.seconds)
        print(
            f"{script.relative_to(options.folder)}: {row.verdict}; {row.plan.partition(':')[0]}", flush=True
        )
        for line in (*row.reason.splitlines(), *row.plan.partition(": ")[2].splitlines()):
            print("   ", line.strip())

    print("\ncheck:", dict(Counter(row.verdict for row in rows.values())))
    print("plan:", dict(Counter(row.plan.partition(":")[0] for row in rows.values() if row.plan)))
    if gains := [row.gain for row in rows.values() if row.plan == "faster" and row.gain]:
        print(f"predicted gain where faster: median {median(gains):.2f}, most {max(gains):.2f}")
    if options.verl:
        errors = composed(options.verl, rows)
        refused = {name for name in errors if "refused" in rows[name].verdict}
        print(
            f"verl's config judged {len(errors)} and refused {sum(map(bool, errors.values()))}. Unlike check:"
        )
        for name, error in errors.items():
            if bool(error) != (name in refused):
                print(f"  {name}: {rows[name].verdict}; verl: {error[:300] or 'takes it'}")


if __name__ == "__main__":
    main()
