"""Links between regions, and the check that they join a cluster into one."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from hetrl.errors import InputError
from hetrl.spec.base import Spec
from hetrl.spec.fields import Flag, Name, number, some_of
from hetrl.spec.limits import MAX_REGIONS
from hetrl.spec.wording import nearest, show

Bandwidth = Annotated[float, number(1e-6, 1e9)]

# Share of a NIC's or link's nominal rate that is payload. 382 of 400 GB/s on EFA (stas00/ml-engineering).
NETWORK_EFFICIENCY = 0.92


def nominal_gbps(gbps: float, measured: bool) -> float:
    """A measured rate is all payload."""
    return gbps / NETWORK_EFFICIENCY if measured else gbps


def _read_pair(value: object) -> object:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InputError(f"expected two regions, not {show(value)}; write them as [ohio, virginia]")
    return value


class Link(Spec):
    """The connection between two regions. All their traffic shares `gbps`, unless it is `per_node`."""

    between: Annotated[tuple[Name, Name], BeforeValidator(_read_pair)] = Field(examples=[["ohio", "paris"]])
    gbps: Bandwidth = Field(examples=[5])
    latency_ms: Annotated[float, number(0, 1_000_000)] | None = None
    per_node: Flag = False
    price_per_gb: Annotated[float, number(0, 1e12)] | None = None  # in either direction
    measured: Annotated[tuple[str, ...], some_of("gbps", "latency_ms")] | None = None

    @property
    def nominal_gbps(self) -> float:
        return nominal_gbps(self.gbps, "gbps" in (self.measured or ()))

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.between[0] == self.between[1]:
            remedy = "inside a region, each node's nic_gbps sets the speed"
            raise InputError(f"links {show(self.between[0])} to itself; remove it: {remedy}", "between")
        return self


def check_regions(first_node: dict[str, int], links: Sequence[Link]) -> None:
    """`first_node` has, for each region that holds a node ("" for none), that node's index in `nodes`."""
    ends = Counter(region for link in links for region in link.between)
    if (count := len(first_node.keys() | ends.keys())) > MAX_REGIONS:
        field = "nodes" if len(first_node) > MAX_REGIONS else "links"
        raise InputError(f"{count:,} regions are over the limit of {MAX_REGIONS}; merge the closest", field)
    _check_repeats(links)
    _check_dead_ends(first_node, links, ends)
    _check_paths(first_node, links)


def _check_repeats(links: Sequence[Link]) -> None:
    seen: dict[frozenset[str], int] = {}
    for index, link in enumerate(links):
        if (first := seen.setdefault(frozenset(link.between), index)) != index:
            pair = " and ".join(map(show, link.between))
            problem = f"links[{first}] already joins {pair}, in both directions; remove one"
            raise InputError(problem, f"links[{index}].between")


def _check_dead_ends(first_node: dict[str, int], links: Sequence[Link], ends: Counter[str]) -> None:
    """A region with no node is a transit point if traffic can pass through it, and otherwise a typo."""
    for index, link in enumerate(links):
        for region in link.between:
            if region in first_node or ends[region] > 1:
                continue
            field, problem = f"links[{index}].between", f"no node is in region {show(region)}"
            unlinked = first_node.keys() - ends.keys() - {""}
            if spelt := nearest(region, unlinked, cutoff=0.6):  # either may be the typo
                problem = f"is {show(spelt)}, but {field} has {show(region)}; spell them alike"
                raise InputError(problem, f"nodes[{first_node[spelt]}].region")
            guess = nearest(region, first_node.keys() - {"", *link.between})
            remedy = (
                f"did you mean {show(guess)}?" if guess else "give a node that region, or remove the link"
            )
            raise InputError(f"{problem}; {remedy}", field)


def _check_paths(first_node: dict[str, int], links: Sequence[Link]) -> None:
    if "" in first_node and len(first_node) > 1:
        other = next(region for region in first_node if region)
        problem = f"missing, so no link can join this node to those in {show(other)}; give it a region too"
        raise InputError(problem, f"nodes[{first_node['']}].region")
    joined = {region: {region} for region in first_node}
    for link in links:
        merged = set(link.between).union(*(joined.get(region, ()) for region in link.between))
        joined |= dict.fromkeys(merged, merged)
    hub = max(first_node, key=lambda region: len(joined[region]))
    for region, node in first_node.items():
        if region not in joined[hub]:
            remedy = f"add a link such as {{between: [{hub}, {region}], gbps: 10}}"
            if guess := nearest(region, joined[hub], cutoff=0.8):
                remedy += f", unless you meant {show(guess)}"
            raise InputError(f"{show(region)} has no path to {show(hub)}; {remedy}", f"nodes[{node}].region")
