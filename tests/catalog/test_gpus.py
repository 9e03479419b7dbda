import csv
from pathlib import Path

import pytest

from hetrl.catalog.gpus import all_gpus, find_gpu
from hetrl.errors import InputError

SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared folder is absent")


def shared_rows(path: str) -> list[dict[str, str]]:
    with (SHARED / path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def refusal(name: str) -> str:
    with pytest.raises(InputError) as caught:
        find_gpu(name)
    assert caught.value.field == ""
    return caught.value.problem


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("  l40s ", "L40S"),
        ("NVIDIA L40", "L40"),
        ("a10g", "A10G"),
        ("A10 24G", "A10"),
        ("NVIDIA A100-SXM4-40GB", "A100-SXM-40GB"),
        ("a100_80gb_sxm", "A100-SXM-80GB"),
        ("A100 SXM 80", "A100-SXM-80GB"),
        ("A100SXM40GB", "A100-SXM-40GB"),
        ("A100 (PCI-E, 40 GB)", "A100-PCIe-40GB"),
        ("NVIDIA-A100-80GB-PCIe", "A100-PCIe-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100-SXM"),
        ("H100 SXM5", "H100-SXM"),
        ("NVIDIA H100 NVL", "H100-NVL"),
        ("H100 96GB", "H100-96GB-HBM2e"),
        ("H 200", "H200-SXM"),
        ("NVIDIA H20-3e", "H20-141GB"),
        ("NVIDIA GH200 480GB", "GH200-96GB"),
        ("NVIDIA GH200 144G HBM3e", "GH200-144GB"),
        ("Tesla V100-PCIE-32GB", "V100-PCIe-32GB"),
        ("4090", "RTX-4090"),
        ("A6000", "RTX-A6000"),
        ("GeForce RTX 2080Ti", "RTX-2080-Ti"),
        ("NVIDIA TITAN RTX", "Titan-RTX"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX-6000-Ada"),
        ("AMD Instinct MI300X", "MI300X"),
        ("AMD Instinct MI355X", "MI355X"),
        ("NVIDIA B300 SXM6", "B300-SXM"),
        ("NVIDIA GB300", "GB300"),
        ("nvidia-a100-80gb", "A100-SXM-80GB"),
        ("g6e.12xlarge", "L40S"),
        ("g6.xlarge", "L4"),
    ],
)
def test_a_usual_spelling_finds_its_card(typed: str, name: str) -> None:
    assert find_gpu(typed).name == name


def test_every_card_answers_to_its_name_however_it_is_separated() -> None:
    for gpu in all_gpus():
        assert find_gpu(gpu.name) is gpu
        assert find_gpu(gpu.name.upper().replace("-", " ")) is gpu


@pytest.mark.parametrize(
    ("typed", "choices"),
    [
        ("A100", "A100-SXM-40GB, A100-SXM-80GB, A100-PCIe-40GB, A100-PCIe-80GB"),
        ("A100-80GB", "A100-SXM-80GB, A100-PCIe-80GB"),
        ("NVIDIA A100 SXM4", "A100-SXM-40GB, A100-SXM-80GB"),
        ("H100", "H100-SXM, H100-PCIe, H100-NVL, H100-96GB-HBM2e"),
        ("H20", "H20-96GB, H20-141GB"),
        ("V100 16GB", "V100-SXM2-16GB, V100-PCIe-16GB"),
    ],
)
def test_an_ambiguous_name_gets_the_choices(typed: str, choices: str) -> None:
    assert refusal(typed).endswith(f"choose one of {choices}")


@pytest.mark.parametrize(
    "typed",
    [
        "RTX 3090 Ti",
        "RTX 4090 D",
        "RTX 4090 Laptop GPU",
        "RTX 4090 48GB",
        "Quadro RTX 6000",
        "RTX 4000 Ada",
        "RTX PRO 6000 Blackwell Max-Q Workstation Edition",
        "A100 20GB",
        "A100-SXM4-40GB MIG 3g.20gb",
        "A10-24Q",
        "A800",
        "H200 NVL",
        "H800 PCIe",
        "V100-SXM3-32GB",
        "g6f.large",
        "NVIDIA",
        "",
        "x" * 100_000,
    ],
    ids=lambda typed: typed[:50],
)
def test_a_card_that_we_lack_is_not_taken_for_a_sibling(typed: str) -> None:
    problem = refusal(typed)
    assert "or define it under gpu_types" in problem
    assert len(problem) < 300


@pytest.mark.parametrize(("typed", "nearest"), [("L40SS", "L40S"), ("H100 MIG 1g.10gb", "H100-SXM")])
def test_an_unknown_name_gets_the_nearest_first(typed: str, nearest: str) -> None:
    assert f"use {nearest}," in refusal(typed)


def test_every_figure_has_a_source() -> None:
    figures = {"tflops", "memory_gib", "memory_gbyte_s", "link_gbyte_s", "host_gbyte_s"}
    for gpu in all_gpus():
        sources = dict(gpu.sources)
        assert set(sources) == figures | ({"fp32_tflops"} if gpu.fp32_tflops else set())
        assert all(sources.values())
        assert set(gpu.assumed) <= set(sources)
        assert gpu.link in ("nvlink", "xgmi", "pcie")
    assert len(set(all_gpus())) == len(all_gpus())


def test_memory_is_what_the_driver_reports_or_a_labelled_assumption() -> None:
    l40s, l40 = find_gpu("L40S"), find_gpu("L40")
    assert l40s.memory_gib == l40.memory_gib == 46068 / 1024
    assert "memory_gib" not in l40s.assumed
    assert "memory_gib" in l40.assumed
    assert "ECC" in dict(l40.sources)["memory_gib"]


def test_cards_before_ampere_lack_bf16() -> None:
    assert [find_gpu(name).bf16 for name in ("T4", "V100-SXM2-16GB", "A10")] == [False, False, True]


@needs_shared
def test_the_published_table_is_carried_over() -> None:
    for row in shared_rows("measured/gpus.csv"):
        gpu = find_gpu(row["gpu"])
        assert gpu.name == row["gpu"]
        most_mib = float(row["reported_memory_mib"] or float(row["memory_gb"]) * 1024)
        assert 0.93 * most_mib < gpu.memory_gib * 1024 <= most_mib
        assert gpu.memory_gbyte_s == float(row["memory_gbyte_s"])
        assert gpu.bf16 == ("fp16 only" not in row["note"])
        assert gpu.link_gbyte_s == float(row["link_one_way_gbyte_s"] or gpu.link_gbyte_s)
        assert gpu.fp32_tflops == (float(row["fp32_tflop_s"]) if row["fp32_tflop_s"] else gpu.fp32_tflops)
        if row["dense_16bit_tflop_s"]:
            assert gpu.tflops == float(row["dense_16bit_tflop_s"])
            assert any(source in dict(gpu.sources)["tflops"] for source in row["source"].split("; "))
        else:
            assert "tflops" in gpu.assumed


@needs_shared
def test_the_names_of_drivers_and_clouds_find_the_right_card() -> None:
    ambiguous = {"A100", "A100-40G", "A100-80G", "A100-80GB", "H100", "H20", "NVIDIA H20", "V100"}
    unknown = {"Ascend910B", "NVIDIA GB10", "NVIDIA Graphics Device"}
    for file in ("driver_names.csv", "cloud_names.csv"):
        for row in shared_rows(f"samples/gpu_names/{file}"):
            if row["name"] in ambiguous | unknown:
                assert ("choose one of" in refusal(row["name"])) == (row["name"] in ambiguous)
                continue
            gpu = find_gpu(row["name"])
            assert set(row["model"].split()) <= set(gpu.name.replace("SXM2", "SXM").split("-"))
            assert 0.93 < gpu.memory_gib / float(row["nominal_gb"]) <= 1
