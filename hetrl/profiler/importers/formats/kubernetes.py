"""Kubernetes' nodes: `kubectl get nodes` as JSON or YAML, and `kubectl describe nodes`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from hetrl.cost.constants import GIB
from hetrl.errors import InputError
from hetrl.profiler.importers.formats.listed_node import ListedNode, repeated
from hetrl.profiler.importers.formats.literals import list_at, table_at, tables, text_at
from hetrl.profiler.importers.tool_output import GpuInfo, ToolOutput
from hetrl.spec.fields import read_name
from hetrl.spec.yaml_reader import read_yaml

COMMAND = "`kubectl get nodes -o json`"

_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
# From the most exact: those of the vendors' operators, then those of the clouds.
_MODEL_LABELS = (
    *("nvidia.com/gpu.product", "amd.com/gpu.product-name", "beta.amd.com/gpu.product-name"),
    *("cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type"),
)
_QUANTITY = re.compile(r"(\d{1,19}(?:\.\d+)?)(?:([kKMGT])(i?)|(m))?")
_YAML = re.compile(r"^apiVersion:.*(?:\n(?:[ -]|\w+:).*)*", re.MULTILINE)
_TABLE_HEADER = re.compile(r"^NAME +STATUS +ROLES", re.MULTILINE)


class KubernetesNode(ListedNode):
    tool = "Kubernetes"


def parse(output: ToolOutput) -> Iterator[KubernetesNode]:
    text = output.text
    documents = [*tables(text, "allocatable"), *_from_yaml(text), *_described(text)]
    if not documents and _TABLE_HEADER.search(text):
        raise InputError(f"kubectl's table of nodes has no GPUs; give the output of {COMMAND}")
    for document in documents:
        for entry in list_at(document, "items") or [document]:
            yield _node(output.path, table_at(entry))


def _from_yaml(text: str) -> list[dict[Any, Any]]:
    if not re.search(r"^ +allocatable:", text, re.MULTILINE):
        return []
    try:
        return [table_at(read_yaml(own)) for own in _YAML.findall(text)]
    except yaml.YAMLError:
        raise InputError(f"the list of nodes is not valid YAML; give the output of {COMMAND}") from None


def _described(text: str) -> Iterator[dict[str, Any]]:
    """In the shape of the JSON."""

    def section(block: str, title: str) -> str:
        return "".join(re.findall(rf"^{title}:(.*(?:\n .*)*)", block, re.MULTILINE))

    for block in re.split(r"^(?=Name: )", text, flags=re.MULTILINE)[1:]:
        if resources := dict(re.findall(r"(\S+): +(\S+)", section(block, "Allocatable"))):
            labels = dict(re.findall(r"(\S+)=(\S*)", section(block, "Labels")))
            ready = re.findall(r"\n +Ready +(\w+)", section(block, "Conditions"))
            yield {
                "metadata": {"name": block.split()[1], "labels": labels},
                "spec": {"unschedulable": section(block, "Unschedulable").strip()},
                "status": {
                    "allocatable": resources,
                    "conditions": [{"type": "Ready", "status": own} for own in ready],
                },
            }


def _node(path: str, entry: dict[Any, Any]) -> KubernetesNode:
    if not (name := text_at(table_at(entry, "metadata"), "name")):
        raise InputError(f"a node comes without its name; give the whole output of {COMMAND}")
    labels, resources = (
        _texts(table_at(entry, "metadata", "labels")),
        _texts(table_at(entry, "status", "allocatable")),
    )
    model = next((labels[key] for key in _MODEL_LABELS if labels.get(key)), "")
    memory = _bytes(labels.get("nvidia.com/gpu.memory", ""))
    card = GpuInfo(model.removesuffix("-SHARED"), memory or None, is_partial=not memory)
    # Time slicing multiplies the resource, and the operator's label still counts the cards.
    count = max((resources.get(key, "0") for key in _RESOURCES), key=lambda own: own != "0")
    if count != "0" and labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1"):
        count = labels.get("nvidia.com/gpu.count", count)
    addresses = (text_at(table_at(own), "address") for own in list_at(table_at(entry, "status"), "addresses"))
    return KubernetesNode(
        path,
        read_name(name),
        cards=repeated(card, count),
        memory_gib=round(_bytes(resources.get("memory", "")) / GIB, 2) or None,
        flaw="MIG slices" if "-MIG-" in model else _flaw(entry),
        aliases=tuple(filter(None, addresses)),
        labels=labels,
    )


def _flaw(entry: dict[Any, Any]) -> str:
    conditions = (_texts(table_at(own)) for own in list_at(table_at(entry, "status"), "conditions"))
    if any(own.get("type") == "Ready" and own.get("status", "").lower() != "true" for own in conditions):
        return "not ready"
    return "cordoned" * (str(table_at(entry, "spec").get("unschedulable")).lower() == "true")


def _texts(table: Mapping[Any, Any]) -> dict[str, str]:
    return {str(key): str(value) for key, value in table.items() if str(value).isprintable()}


def _bytes(quantity: str) -> float:
    if not (found := _QUANTITY.fullmatch(quantity)):
        return 0.0
    power = -1 if found[4] else " KMGT".index((found[2] or " ").upper())
    return float(found[1]) * (1024.0 if found[3] else 1000.0) ** power
