"""The changes that are worth planning a job again for: to its links, its nodes and its workload."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

from hetrl.cost.constraints import names_in
from hetrl.cost.device import WITH_FP8
from hetrl.cost.topology import nic_gbps
from hetrl.solver.problem import FREE_SOLVERS
from hetrl.spec.cluster import Link, Machine, Node
from hetrl.spec.plan import Estimate, Plan
from hetrl.spec.wording import counted

_FASTER = 10  # times, as the steps between the links that are sold are
_FASTER_NICS, _FAST_NIC_GBPS = 4, 3200
_STALENESS = 4
_MOST_KINDS = 4  # of node, since each costs two searches
MOST_CHANGES = 1 + 2 + 2 * _MOST_KINDS + 4  # none, and those to the network, the nodes and the workload
_FINISHED = ("proven", "converged", "effort")


class Change(NamedTuple):
    """It replaces keys of the cluster, or of the workload."""

    sentence: str
    cluster: Mapping[str, Any] = {}
    workload: Mapping[str, Any] = {}

    @property
    def changes_learning(self) -> bool:
        return bool(self.workload.keys() - {"constraints"})


def changes_for(plan: Plan, estimate: Estimate) -> list[Change]:
    return [
        *_nothing(plan),
        *_links(plan, estimate),
        *_nics(plan, estimate),
        *_nodes(plan, estimate),
        *_workload(plan),
    ]


def _nothing(plan: Plan) -> Iterator[Change]:
    """Where a search may beat the plan as things are. Each other change would get the credit for that."""
    search = plan.comparable_search
    if not (search and search.solver in FREE_SOLVERS and search.stopped in _FINISHED and search.baselines):
        yield Change("Search again, with nothing changed. The other rows include this gain.")


def _links(plan: Plan, estimate: Estimate) -> Iterator[Change]:
    """The busiest. If nothing much crosses any, the one that keeps most arithmetic idle."""
    links, idle = plan.cluster.links, {name for own in estimate.idle for name in own.nodes}
    unused = Counter[str]()
    for machine in plan.cluster.machines:
        unused[machine.region] += round(sum(gpu.tflops for gpu in machine.gpus)) * (machine.name in idle)
    working = {own.region for own in plan.cluster.machines if own.gpus and own.name not in idle}

    def promise(place: int) -> tuple[float, ...]:
        ends = links[place].between
        return (
            round(estimate.links[place].busy_share, 1),
            not working.isdisjoint(ends),
            sum(map(unused.__getitem__, ends)),
        )

    def faster(*chosen: Link) -> dict[str, Any]:
        return {
            "links": [_keys(own) | ({"gbps": _FASTER * own.gbps} if own in chosen else {}) for own in links]
        }

    if links:
        link = links[max(range(len(links)), key=promise)]
        rates = f"from {link.gbps:,.4g} to {_FASTER * link.gbps:,.4g} Gbit/s"
        yield Change(f"Raise the link between {' and '.join(link.between)} {rates}.", faster(link))
    if links[1:]:
        yield Change(f"Make every link between regions {_FASTER} times as fast.", faster(*links))


def _nics(plan: Plan, estimate: Estimate) -> Iterator[Change]:
    """In one region, they are the links."""
    rates = {own.name: nic_gbps(own) for own in plan.cluster.machines if own.gpus}
    if plan.cluster.links or len(rates) < 2 or (slowest := min(rates.values())) >= _FAST_NIC_GBPS:
        return
    faster = {"nic_gbps": _FASTER_NICS * slowest}
    nodes = [
        _keys(node)
        | (faster | {"measured": _unmeasured(node)} if rates.get(node.names[0]) == slowest else {})
        for node in plan.cluster.nodes
    ]
    yield Change(
        f"Raise the slowest NICs from {slowest:,.4g} to {_FASTER_NICS * slowest:,.4g} Gbit/s.",
        {"nodes": nodes},
    )


def _unmeasured(node: Node) -> list[str] | None:
    return [key for key in node.measured or () if key != "nic_gbps"] or None


def _nodes(plan: Plan, estimate: Estimate) -> Iterator[Change]:
    """One more goes beside the most that are at work, and one fewer comes from the idlest or the fewest."""
    used, nodes = estimate.host_memory_gib, plan.cluster.nodes
    machines = {machine.name: machine for machine in plan.cluster.machines}
    at_work = Counter(machines[name].region for name in used)
    kinds = defaultdict[tuple[str, ...], list[Node]](list)
    for node in (node for node in nodes if node.gpus):
        kinds[_kind(machines[node.names[0]])].append(node)

    def worth(node: Node) -> tuple[float, int]:
        return sum(name in used for name in node.names) / len(node.names), at_work[node.region or ""]

    def size(kind: tuple[str, ...]) -> float:
        return sum(gpu.tflops for node in kinds[kind] for name in node.names for gpu in machines[name].gpus)

    def described(node: Node) -> str:
        gpus = Counter(gpu.name for gpu in machines[node.names[0]].gpus)
        held = " and ".join(counted(number, f"{name} GPU") for name, number in gpus.items())
        return f"{'spot ' * bool(node.spot)}node of {held}{f' in {node.region}' if node.region else ''}"

    def replaced(node: Node, *entries: dict[str, Any]) -> dict[str, Any]:
        return {"nodes": [keys for own in nodes for keys in (entries if own is node else [_keys(own)])]}

    for kind in sorted(kinds, key=size, reverse=True)[:_MOST_KINDS]:
        best, worst = max(kinds[kind], key=worth), min(kinds[kind][::-1], key=worth)
        if best.count and f"{best.name}-{best.count}" not in machines:
            more, names = [_keys(best) | {"count": best.count + 1}], {}
        else:
            name = next(name for number in count(2) if (name := f"{best.name}-{number}") not in machines)
            more = [_keys(best), _keys(best) | {"name": name, "count": None}]
            names = _constraints(plan, best.name, [best.name, name])
        yield Change(f"Add a {described(best)}, like {best.name}.", replaced(best, *more), names)
        if len(machines) > 1:
            # One with no GPUs stays, so that its region still carries traffic.
            fewer = {"count": len(worst.names) - 1} if worst.names[1:] else {"gpu": None, "gpus": 0}
            sentence = f"Remove {worst.names[-1]}, a {described(worst)}."
            yield Change(
                sentence, replaced(worst, _keys(worst) | fewer), _constraints(plan, worst.names[-1], [])
            )


def _constraints(plan: Plan, name: str, names: list[str]) -> dict[str, Any]:
    """With `names` in place of a node's, if any has it."""
    if not (rules := plan.workload.constraints) or name not in names_in(plan.workload):
        return {}
    tasks = {
        task: {
            key: renamed
            for key, listed in own.model_dump(exclude_none=True).items()
            if (renamed := [new for old in listed for new in (names if old == name else [old])])
            or key == "only"
        }
        for task, own in rules.tasks.items()
    }
    return {"constraints": rules.model_dump(mode="json") | {"tasks": tasks}}


def _kind(machine: Machine) -> tuple[str, ...]:
    return *sorted(gpu.name for gpu in machine.gpus), "spot" * machine.spot


def _workload(plan: Plan) -> Iterator[Change]:
    workload, response = plan.workload, plan.workload.response
    if workload.mode == "sync":
        yield Change("Run in async mode, with samples one step stale.", workload={"mode": "async"})
    staleness = max(_STALENESS, 2 * workload.staleness)
    start = "Run in async mode with max_staleness" if workload.mode == "sync" else "Raise max_staleness to"
    yield Change(f"{start} {staleness}.", workload={"mode": "async", "max_staleness": staleness})
    has_fp8 = any(gpu.architecture in WITH_FP8 for machine in plan.cluster.machines for gpu in machine.gpus)
    if workload.rollout_precision != "fp8" and workload.precision != "fp32":
        weights_only = "" if has_fp8 else ", which on these GPUs only shrinks its weights"
        yield Change(f"Run rollout in FP8{weights_only}.", workload={"rollout_precision": "fp8"})
    if cap := response.max // 2:
        mean = _mean_under(cap, response.mean, response.max)
        lengths = f"from {response.max:,} to {cap:,} tokens, which takes their mean to about {mean:,}"
        yield Change(
            f"Cut the cap on responses {lengths}.", workload={"response_tokens": {"mean": mean, "max": cap}}
        )


def _mean_under(cap: int, mean: float, most: int) -> int:
    """Of lengths that are spread as the cost model takes them to be, once they are cut off at `cap`."""
    return max(1, min(cap, round(mean * (1 - (1 - cap / most) ** (most / mean)))))


def _keys(entry: Link | Node) -> dict[str, Any]:
    return entry.model_dump(mode="json")
