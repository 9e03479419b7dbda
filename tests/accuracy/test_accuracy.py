"""The cost model against the published measurements."""

import csv
import json
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

import figures
import hetrl
from hetrl.cost.fitted import FITTED, TABLE
from rows.case import mean_seconds
from rows.fitting import Fit, Free
from rows.reading import read_cases, read_pairs
from rows.scoring import report
from rows.table import BUNDLED, read_table

SCRIPT = Path(__file__).parents[2] / "profiles" / "accuracy.py"


@pytest.fixture(scope="module")
def tables():
    return read_cases(BUNDLED)


@pytest.fixture(scope="module")
def results(tables):
    return report(tables, read_pairs(BUNDLED))


# Just above what the model reaches. Lower them when it gets better.
@pytest.mark.parametrize(
    ("table", "median", "mean"),
    [
        ("training", 0.065, 0.09),
        ("generation", 0.10, 0.19),
        ("rl_steps", 0.09, 0.11),
        ("memory", 0.08, 0.26),
        ("rl_steps_2026", 0.125, 0.24),
        ("weight_sync", 0.18, 0.29),
        ("trainer_only", 0.13, 0.18),
        ("trainer_memory", 0.075, 0.12),
        ("async_gain", 0.14, 0.16),
    ],
)
def test_accuracy_gets_no_worse(results, table, median, mean):
    assert results[table]["median_error"] <= median
    assert results[table]["mean_error"] <= mean


def test_every_step_of_2026_is_described_and_fits(results):
    assert [results["rl_steps_2026"][key] for key in ("rows", "skipped", "not_fitting")] == [20, 0, 0]


def test_no_constant_is_fitted_to_one_row():
    entries = tomllib.loads(TABLE.read_text(encoding="utf-8"))["constants"]
    assert [name for name, entry in entries.items() if entry["rows"] == 1] == []


def test_layouts_and_modes_come_out_in_the_measured_order(results):
    assert results["mixed_rank_correlation"] >= 0.75
    assert results["sync_async_pairs"] == {"pairs": 5, "in_measured_order": 5}


def test_calibrating_on_one_row_carries_over(results):
    assert results["calibrated"]["all"]["median_error"] <= 0.11


def test_only_grade_c_rows_and_one_with_no_link_are_skipped(results):
    others = [row["reason"] for row in results["skipped_rows"] if not row["reason"].startswith("grade C")]
    assert others == ["the rate of its link is not stated"]
    assert [results[name]["rows"] for name in ("training", "generation", "rl_steps", "memory")] == [
        108,
        113,
        52,
        38,
    ]


def test_the_docs_have_todays_figures(results):
    for name, places in figures.tables(results).items():
        page = (figures.DOCS / name).read_text(encoding="utf-8")
        assert figures.with_tables(page, places) == page, "run profiles/figures.py"


def test_a_rows_plan_gives_the_same_time_through_the_library(tables):
    case = next(case for case in tables["rl_steps"].cases if case.row["id"] == "verl-practice-grpo7b-2")
    evaluated = hetrl.evaluate(json.loads(case.plans[0].to_json())).estimate
    assert evaluated.step_seconds == pytest.approx(case.steps()[0].seconds)


def test_the_fit_finds_a_constant_that_the_rows_were_made_with(tables):
    true = {**FITTED, "memory_efficiency": 0.5}
    cases = [
        replace(c, seconds=mean_seconds(c.steps(true), c.scored)) for c in tables["generation"].cases[::4]
    ]
    fit = Fit(cases, {"memory_efficiency": Free(prior=0.8, doubt=10, most=1)}, FITTED, rounds=3)
    assert fit.constants["memory_efficiency"] == pytest.approx(0.5, rel=0.02)
    assert max(abs(point.log_ratio) for point in fit.held_out()) < 0.03


def test_a_held_out_source_has_no_say_in_the_fit_that_predicts_it(tables):
    cases, true = tables["generation"].cases[::4], {**FITTED, "memory_efficiency": 0.5}
    odd = cases[0].row.source
    made = [
        replace(c, seconds=mean_seconds(c.steps(true), c.scored) * (1.15 if c.row.source == odd else 1))
        for c in cases
    ]
    fit = Fit(made, {"memory_efficiency": Free(prior=0.8, doubt=10, most=1)}, FITTED, rounds=3)
    assert fit.constants["memory_efficiency"] < 0.48
    assert fit.without[odd]["memory_efficiency"] == pytest.approx(0.5, rel=0.02)


def write_rows(folder, table, like, *changes):
    row = next(row.cells for row in read_table(BUNDLED, table) if row["id"].startswith(like))
    with (folder / f"{table}.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, row)
        writer.writeheader()
        writer.writerows(row | change for change in changes)


def test_the_script_takes_any_folder_and_says_why_it_skips_a_row(tmp_path):
    faults = (
        {"gpu_match": "Z9000"},
        {"iteration_s": ""},
        {"tp": "three"},
        {"tp": "3"},
        {"layers_per_stage": "9|9"},
    )
    write_rows(tmp_path, "training", "amp-t4-3", {}, *(fault | {"id": str(fault)} for fault in faults))
    done = subprocess.run(
        [sys.executable, SCRIPT, "--data", tmp_path, "--json"], capture_output=True, check=True
    )
    found = json.loads(done.stdout)
    assert (found["training"]["rows"], found["training"]["skipped"]) == (6, 5)
    assert [row["id"] for row in found["skipped_rows"] if row["reason"]] == list(map(str, faults))
    assert found["generation"] == {"rows": 0, "skipped": 0, "median_error": None, "mean_error": None}
    assert found["mixed_rank_correlation"] is None


def test_a_last_stage_with_no_layer_takes_the_head_off_the_one_before(tmp_path):
    write_rows(
        tmp_path, "training", "amp-t4-3", {"layers_per_stage": "1|1|22|0"}, {"layers_per_stage": "1|0|1|22"}
    )
    alone, together = (
        case.steps()[0].layouts["actor_train"] for case in read_cases(tmp_path)["training"].cases
    )
    assert alone.mask.bit_count() == 16
    assert alone.compute_seconds < 0.95 * together.compute_seconds


def test_latencies_and_throughput_are_one_measurement(tmp_path):
    latencies = {"output_tokens_per_s": "", "first_token_ms": "190", "per_output_token_ms": "30"}
    write_rows(tmp_path, "generation", "massed", latencies, {"output_tokens_per_s": "1024"})
    assert [case.seconds for case in read_cases(tmp_path)["generation"].cases] == [4, 4]
