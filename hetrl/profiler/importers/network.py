"""NICs and links between regions, from iperf3 and from all-reduces that crossed the network."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hetrl.errors import InputError
from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.finding import Finding, some
from hetrl.profiler.importers.formats.iperf import COMMAND, Transfer
from hetrl.profiler.importers.formats.nccl import Collective
from hetrl.profiler.importers.roster import Roster
from hetrl.spec.wording import show

_LOOPBACK = ("127.", "::1", "::ffff:127.")
_FAR_RTT_US = 2000  # longer than inside a data centre
_FULL_LOSS_PERCENT = 1  # with less, UDP did not fill the path


class Target(NamedTuple):
    """A node's NIC, or the link between two regions."""

    of: str
    regions: tuple[str, str] | None = None

    @property
    def key(self) -> str:
        return "gbps" if self.regions else "nic_gbps"


class Network:
    def __init__(self, draft: Draft, roster: Roster, link: tuple[str, str] | None) -> None:
        self._draft, self._roster, self._link = draft, roster, link

    def targets(self, test: Collective, nodes: Sequence[str]) -> list[Target]:
        """--link is not about a test that stayed on one host."""
        named = [] if len(test.hosts) == 1 else self._named()
        return named or self._between(nodes or [self._roster.home(test)], test)

    def use_all_reduce(self, test: Collective, targets: Sequence[Target]) -> None:
        """In a ring, the bus bandwidth is what enters and leaves each node."""
        for target in targets:
            self._set_rate(target, round(8 * test.largest.busbw, 2))
            reason = "the network, and not the bus inside a node, held back the all-reduce of several hosts"
            self._draft.notes.assume(target.of, target.key, reason)

    def use_transfers(self, transfers: Sequence[Transfer]) -> None:
        found = defaultdict(list)
        for transfer in transfers:
            _check(transfer)
            for target in self._named() or self._between(self._nodes(transfer), transfer):
                self._draft.notes.record(target.of, transfer)
                found[target].append(transfer)
        for target, own in found.items():
            best = _representative(own)
            self._set_rate(target, best.bits_per_s / 1e9)
            if target.regions and (rtts := [transfer.rtt_us for transfer in own if transfer.rtt_us]):
                self._draft.set_link(target.regions, "latency_ms", min(rtts) / 2000)
            for doubt in _doubts(best, target):
                self._draft.notes.warn(target.of, target.key, doubt)

    def _set_rate(self, target: Target, gbps: float) -> None:
        self._draft.notes.forget(target.of, target.key)
        if target.regions:
            self._draft.set_link(target.regions, target.key, gbps)
        else:
            self._draft.set_node(target.of, target.key, gbps, measured=True)

    def _nodes(self, transfer: Transfer) -> list[str]:
        ends = [node for node in map(self._roster.match, transfer.ends) if node]
        if len(ends) == 2:
            return ends
        try:
            home = self._roster.home(transfer)
        except InputError as error:
            raise InputError(
                f"{error.problem}, or --link with two regions or nodes", "", error.source
            ) from None
        if not self._draft.node(home):
            raise InputError(
                f"the cluster has no node {show(home)}; it has {some(self._draft.machines)}", "--node"
            )
        return [home]

    def _named(self) -> list[Target]:
        """What --link names."""
        if not self._link:
            return []
        regions = self._draft.regions
        nodes = [None if end in regions else self._roster.match(end) for end in self._link]
        for end, node in zip(self._link, nodes, strict=True):
            if not node and end not in regions:
                known = some([*sorted(regions), *self._draft.machines])
                raise InputError(
                    f"{show(end)} is neither a region nor a node; the cluster has {known}", "--link"
                )
        one, other = (
            self._region(node) if node else end for end, node in zip(self._link, nodes, strict=True)
        )
        if one != other and one and other:
            return [_link(one, other)]
        if one != other:
            bare = nodes[0] if other else nodes[1]
            remedy = f"give it one with --node {bare} --region NAME"
            raise InputError(
                f"{bare} has no region, and the other end is in {one or other}; {remedy}", "--link"
            )
        if None in nodes or nodes[0] == nodes[1]:
            raise InputError("needs two regions, or two nodes; for one node's NIC, give --node", "--link")
        return [Target(node) for node in nodes if node]

    def _between(self, nodes: Sequence[str], finding: Finding) -> list[Target]:
        regions = sorted({region for node in nodes if (region := self._region(node))})
        if len(regions) > 2:
            raise finding.refusal(f"It crossed {some(regions)}; say which link held it back with --link")
        return [_link(*regions)] if len(regions) == 2 else [Target(node) for node in dict.fromkeys(nodes)]

    def _region(self, node: str) -> str:
        return str(self._draft.node(node).get("region", ""))


def _link(one: str, other: str) -> Target:
    return Target(" and ".join(sorted((one, other))), (one, other))


def _check(transfer: Transfer) -> None:
    if any(end.startswith(_LOOPBACK) for end in transfer.ends):
        raise transfer.refusal(f"That never left the machine; run {COMMAND} against another one")
    if transfer.lost_percent is not None and transfer.lost_percent < _FULL_LOSS_PERCENT:
        raise transfer.refusal(f"UDP with no loss only shows the rate that -b asked for; run {COMMAND}")


def _representative(transfers: Sequence[Transfer]) -> Transfer:
    """The best test of each direction, then the slower direction, of the best pair of hosts."""
    best = {each.ends: each for each in sorted(transfers, key=_rate)}
    return max((min(each, best.get(ends[::-1], each), key=_rate) for ends, each in best.items()), key=_rate)


def _rate(transfer: Transfer) -> float:
    return transfer.bits_per_s


def _doubts(transfer: Transfer, target: Target) -> Iterator[str]:
    bound = f"{transfer.bits_per_s / 1e9:.3g} Gbit/s is only a lower bound"
    if transfer.lost_percent is not None:
        yield f"comes from UDP, which lost {transfer.lost_percent:.3g}%; TCP may get less, so run {COMMAND}"
    elif transfer.paced:
        yield f"{bound}, since -b held iperf3 back; run it without"
    elif transfer.streams == 1:
        limit = "its window" if transfer.retransmits == 0 else "its window, losses or one CPU"
        yield f"{bound}, since one stream is often limited by {limit}; run {COMMAND}"
    if not target.regions and (rtt := transfer.rtt_us or 0) > _FAR_RTT_US:
        yield f"an RTT of {rtt / 1e3:.3g} ms suggests a link between regions; if so, name them with --link"
