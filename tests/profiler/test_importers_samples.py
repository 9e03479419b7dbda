"""Other people's files, against the values that their index gives."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

from hetrl.errors import InputError
from hetrl.profiler.importers.importer import ImportOptions, import_files, read_results

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
LACKS = {
    "h100_mig_all_fields": "MIG is enabled",
    "a100_mig_no_permission": "memory .* is unknown.*MIG",
    "gb10_memory_na": "memory .* is unknown",
    "mixed_no_memory_column": "memory is unknown",
    "alltoall_8xa100_wrong_collective": "not an all-reduce",
    "allreduce_144xgb200_tail_only": "810.41.*GPUs unknown",
    "allreduce_64xh100_no_device_list": "386.56.*GPUs unknown",
    "allreduce_mpi_prefix_fragment": "4 MiB is too small",
    "nodes_address_is_hostname": "P100.*memory is unknown",
    "nodes_4xa100_one_cpu": "memory or socket unknown",
    "status_": "only totals",
    "cluster_resources": "only totals.*G, RTX",
    "iperf3/": "Gbit/s.*GPUs unknown",
    "nvidia_smi_topo/": "GPU model is missing",
}
UNREADABLE = ("h100_mig_all_fields", "alltoall_8xa100_wrong_collective")
NOT_IN_THE_FILE = ("ranks_per_source_text", "gpu_model", "gpus_per_node", "gpu_memory")


def smi_csv(found):
    memory = [card.memory_mib for card in found.cards]
    units = {f"{key} [MiB]": value for key, value in found.rows[0].items()}
    models, columns = Counter(card.name for card in found.cards), list(found.rows[0])
    return (
        found.rows[0]
        | units
        | {"memory_mib": memory if any(memory) else None, "models": models, "columns": columns}
    )


def smi_topo(found):
    paths = {path for row in found.paths for path in row}
    link = next((path for path in paths if path.startswith("NV")), None)
    slowest = next((path for path in paths if f"{path} as the slowest" in found.summary), None)
    return {
        "nvlink_groups": found.nvlink_groups,
        "numa_groups": found.numa_groups,
        "link": link,
        "slowest": slowest,
    }


def nccl(found):
    return {
        "gpu": next((rank.gpu for rank in found.listed.values()), None),
        "busbw_GBps": found.figures["busbw_gbyte_s"],
        "algbw_GBps": found.figures["algbw_gbyte_s"],
        "avg_busbw_GBps": found.figures["average_busbw_gbyte_s"],
        "time_us_at_8B": found.figures["time_at_8_bytes_us"],
    }


def ray(found):
    if "nodes" in found.figures:
        return {"schedulable": "cannot be scheduled" not in found.summary}
    cluster = import_files([found.path], ImportOptions(gpus=["A100-SXM-40GB"]))
    return {
        "nodes": len(cluster.nodes),
        "accelerator_type": found.accelerator,
        "node_resource": f"node:{found.address}",
        "verl_pool_schedulable": "verl pool" not in "".join(cluster.profile.warnings),
    }


KINDS = {
    "nvidia_smi_csv": smi_csv,
    "nvidia_smi_topo": smi_topo,
    "nccl_tests": nccl,
    "ray": ray,
    "iperf3": lambda _: {},
}


def rows():
    if not SAMPLES.is_dir():
        return []  # which skips the tests
    with (SAMPLES / "INDEX.csv").open(encoding="utf-8") as index:
        return [pytest.param(row, id=row["file"]) for row in csv.DictReader(index) if row["kind"] in KINDS]


@pytest.mark.parametrize("row", rows())
def test_a_sample_gives_its_values_or_says_what_it_lacks(row):
    path, expected = str(SAMPLES / row["file"]), json.loads(row["expected"])
    if lacks := next((message for name, message in LACKS.items() if name in row["file"]), None):
        with pytest.raises(InputError, match=lacks):
            import_files([path], ImportOptions())
    else:
        assert import_files([path], ImportOptions()).nodes[0].gpus == expected.get(
            "gpus", expected.get("ranks")
        )
    if Path(path).stem not in UNREADABLE:
        (found,) = read_results(path)
        values = found.figures | KINDS[row["kind"]](found)
        expected = {key: value for key, value in expected.items() if key not in NOT_IN_THE_FILE}
        assert {key: values[key] for key in expected} == expected
