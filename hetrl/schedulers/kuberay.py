"""A RayJob with a worker group for each kind of node, for KubeRay 1.6 or later."""

import base64
import gzip
from typing import Any, NamedTuple

import yaml

from hetrl.nodes.matching import LABEL, label_for
from hetrl.schedulers.job import WAIT_SECONDS, NodeKind, is_listed_by, job_name, node_kinds, plan_line
from hetrl.spec.plan import Plan

_RAY_VERSION = "2.61.0"  # as in the `run` extra. KubeRay refuses tokens without it.
_SHARED, _PLANS = "/shared", "/etc/hetrl"
_INDEX = "metadata.labels['ray.io/worker-group-replica-index']"
_MEMORY_SLACK = 0.03
_FAMILIES = {"ada": "ada-lovelace"}  # where NVIDIA's GPU feature discovery has another word than the catalog


class Site(NamedTuple):
    image: str = "hetrl-ray-gpu"
    volume: str = "hetrl-shared"  # a claim that every pod can write to


def ray_job(plan: Plan, stem: str, site: Site) -> str:
    name, kinds = job_name(stem), node_kinds(plan)
    # Compressed, since a ConfigMap holds 1 MiB.
    packed = base64.b64encode(gzip.compress(plan_line(plan).encode(), mtime=0)).decode()
    apply = f"python3 -m hetrl apply /tmp/plan.json --ray auto --wait {WAIT_SECONDS} -o {_SHARED}/runs/{name}"
    head = _pod(site, "ray-head", {"resources": {"requests": {"cpu": "2", "memory": "16Gi"}}}, name)
    cluster = {
        "rayVersion": _RAY_VERSION,
        "authOptions": {"mode": "token"},
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": head},
        "workerGroupSpecs": [_group(plan, site, kind, place) for place, kind in enumerate(kinds)],
    }
    unpack = f"gunzip < {_PLANS}/plan.json.gz > /tmp/plan.json"
    job = {
        "entrypoint": f"bash -c '{unpack} && cd {_SHARED} && exec {apply}'",
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": cluster,
    }
    documents = [
        {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": name}, "spec": job},
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name},
            "binaryData": {"plan.json.gz": packed},
        },
    ]
    about = [
        "For `kubectl create -f`, with KubeRay 1.6 or later, which makes Ray's token.",
        f"Relative paths start in the volume, at {_SHARED}, and the run's folder is there too.",
        *(f"kind-{place}: nodes of {kind.description}" for place, kind in enumerate(kinds)),
    ]
    text = yaml.safe_dump_all(documents, sort_keys=False, width=2**30)
    return "".join(f"# {line}\n" for line in about) + text.removesuffix("\n")


def _group(plan: Plan, site: Site, kind: NodeKind, place: int) -> dict[str, Any]:
    """A group's pods are alike, so each finds its label by its index, which its replacement inherits."""
    variables = [
        {"name": "HETRL_NODES", "value": ",".join(kind.labels)},
        {"name": "HETRL_INDEX", "valueFrom": {"fieldRef": {"fieldPath": _INDEX}}},
    ]
    resource = "amd.com/gpu" if _is_amd(kind) else "nvidia.com/gpu"
    limits = {} if kind.gpus[0].cpu else {resource: len(kind.gpus)}
    resources = {"requests": {"cpu": str(4 * len(kind.gpus))}, "limits": limits}
    template = _pod(site, "ray-worker", {"env": variables, "resources": resources})
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": _terms(plan, kind)}}
    if _terms(plan, kind):
        template["spec"]["affinity"] = {"nodeAffinity": required}
    template["spec"]["tolerations"] = [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}]
    label = f'{LABEL}=`echo "$HETRL_NODES" | cut -d, -f$((HETRL_INDEX + 1))`'
    return {
        "groupName": f"kind-{place}",
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), len(kind.names)),
        "rayStartParams": {"num-gpus": str(len(kind.gpus)), "labels": label},
        "template": template,
    }


def _terms(plan: Plan, kind: NodeKind) -> list[dict[str, Any]]:
    """The very nodes, where Kubernetes listed them. Else any with such GPUs, by NVIDIA's labels."""
    if is_listed_by("Kubernetes", plan, kind):
        return [{"matchFields": [_rule("metadata.name", "In", name)]} for name in kind.names]
    gpu, rules = kind.gpus[0], []
    if gpu.architecture and not (gpu.cpu or _is_amd(kind)):
        least, most = (round(1024 * gpu.memory_gib * (1 + sign * _MEMORY_SLACK)) for sign in (-1, 1))
        rules += [_rule("nvidia.com/gpu.family", "In", _FAMILIES.get(gpu.architecture, gpu.architecture))]
        rules += [_rule("nvidia.com/gpu.memory", "Gt", least), _rule("nvidia.com/gpu.memory", "Lt", most)]
    if plan.cluster.links:
        rules.append(_rule("topology.kubernetes.io/region", "In", label_for(kind.region)))
    return [{"matchExpressions": rules}] if rules else []


def _rule(key: str, operator: str, value: object) -> dict[str, Any]:
    return {"key": key, "operator": operator, "values": [str(value)]}


def _is_amd(kind: NodeKind) -> bool:
    return kind.gpus[0].architecture.startswith("cdna")


def _pod(site: Site, name: str, container: dict[str, Any], plan: str | None = None) -> dict[str, Any]:
    volumes = {_SHARED: {"name": "shared", "persistentVolumeClaim": {"claimName": site.volume}}}
    volumes |= {_PLANS: {"name": "plan", "configMap": {"name": plan}}} if plan else {}
    mounts = [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
    own = {"name": name, "image": site.image, **container, "volumeMounts": mounts}
    return {"spec": {"containers": [own], "volumes": list(volumes.values())}}
