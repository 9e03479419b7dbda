"""`profile --from`: first which nodes there are, then their GPUs, then the links inside and between them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from hetrl.errors import InputError
from hetrl.profiler.importers import all_reduce, bus, hosts
from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.finding import QUERY, Card, Finding, tally
from hetrl.profiler.importers.formats import ray_nodes
from hetrl.profiler.importers.formats.iperf import Transfer
from hetrl.profiler.importers.formats.nccl import Collective
from hetrl.profiler.importers.formats.ray_nodes import RayNode
from hetrl.profiler.importers.formats.ray_totals import RayTotals
from hetrl.profiler.importers.formats.smi_csv import GpuList
from hetrl.profiler.importers.formats.smi_topo import Wiring
from hetrl.profiler.importers.identification import Identifier
from hetrl.profiler.importers.inventory import Sighting, Sightings, take_inventory
from hetrl.profiler.importers.network import Network
from hetrl.profiler.importers.recognition import read_findings
from hetrl.profiler.importers.roster import Roster
from hetrl.profiler.importers.subject import Subject
from hetrl.spec.cluster import Cluster
from hetrl.spec.wording import show

_F = TypeVar("_F", bound=Finding)


def import_files(paths: Sequence[str], subject: Subject, earlier: Cluster | None = None) -> Cluster:
    """The cluster that the files describe, or `earlier` with what they add. Their order does not matter."""
    findings = [found for path in dict.fromkeys(paths) for found in read_findings(path)]
    draft = _Import(findings, subject, earlier).run(uses_labels=True)
    with suppress(InputError):  # no links may join the regions of Ray's labels; any other fault comes again
        return draft.finish()
    return _Import(findings, subject, earlier).run(uses_labels=False).finish()


class _Import:
    def __init__(self, findings: Sequence[Finding], subject: Subject, earlier: Cluster | None) -> None:
        self._findings, self._subject = findings, subject
        self._draft = Draft(earlier)
        self._roster = Roster(self._draft, subject.node)
        self._network = Network(self._draft, self._roster, subject.link)
        self._seen: defaultdict[str, Sightings] = defaultdict(Sightings)

    def run(self, uses_labels: bool) -> Draft:
        listed = self._place_ray_nodes() or self._place_lone_node()
        wirings = self._place_machines()
        tests = [
            (test, self._place_test(test)) for test in sorted(self._all(Collective), key=all_reduce.weight)
        ]
        self._take_inventories()
        self._check_use()
        self._set_regions()
        hosts.use_regions(self._draft, listed, uses_labels)
        for name, node in listed.items():
            hosts.use_ray_node(self._draft, name, node)
        for name, wiring in wirings:
            bus.use_wiring(self._draft, name, wiring)
        for test, nodes in tests:
            all_reduce.use(self._draft, self._network, test, nodes)
        self._network.use_transfers(self._all(Transfer))
        for totals in self._all(RayTotals):
            hosts.use_totals(self._draft, totals)
        return self._draft

    def _all(self, kind: type[_F]) -> list[_F]:
        return [found for found in self._findings if isinstance(found, kind)]

    def _place_ray_nodes(self) -> dict[str, RayNode]:
        nodes = self._all(RayNode)
        named = self._roster.enrol_ray(hosts.living(nodes))
        for name, node in named.items():
            self._seen[name].ray.append(Sighting(node, node.cards))
        if nodes:
            hosts.note_absent(self._draft, nodes, named)
        return named

    def _place_lone_node(self) -> dict[str, RayNode]:
        for totals in self._all(RayTotals):
            if node := totals.only_node:
                (name,) = self._roster.enrol_ray([node])
                self._seen[name].ray.append(Sighting(totals, node.cards))
                return {name: node}
        return {}

    def _place_machines(self) -> list[tuple[str, Wiring]]:
        tests = [test for test in self._all(Collective) if len(test.hosts) == 1]
        findings = [*self._all(GpuList), *self._all(Wiring), *tests]
        guesses = [not self._roster.is_named(found) for found in findings]
        wirings = []
        for found, name, is_guess in zip(findings, self._roster.place(findings), guesses, strict=True):
            seen = self._seen[name]
            if isinstance(found, GpuList):
                self._draft.notes.record(name, found)
                seen.is_guess = is_guess and not seen.ray
                seen.lists.append(found)
            elif isinstance(found, Wiring):
                seen.wirings.append(Sighting(found, [Card()] * len(found.paths)))
                wirings.append((name, found))
            elif isinstance(found, Collective):
                seen.tests += [Sighting(found, cards) for cards in found.hosts.values()]
        return wirings

    def _place_test(self, test: Collective) -> list[str]:
        """The nodes that it ran on, as far as they are known."""
        if len(test.hosts) == 1:
            return [name for name, seen in self._seen.items() if any(s.source is test for s in seen.tests)]
        for host in test.hosts if self._roster.is_empty else ():
            self._roster.enrol(host)
        known = {node: cards for host, cards in test.hosts.items() if (node := self._roster.match(host))}
        for node, cards in known.items():
            self._seen[node].tests.append(Sighting(test, cards))
        return list(known)

    def _take_inventories(self) -> None:
        cards = [card for seen in self._seen.values() for card in seen.cards]
        identifier = Identifier(self._draft, self._subject.gpus, cards)
        for name, seen in self._seen.items():
            take_inventory(self._draft, identifier, name, seen)
        names = [gpu for node in self._draft.machines for gpu in self._draft.gpu_names(node)]
        if not names:
            raise _no_gpu(self._findings[0])
        for offered in identifier.offered:
            if not any(identifier.is_same(offered, name) for name in set(names)):
                raise InputError(
                    f"the files leave no GPU open to be {offered}: they have {tally(names)}", "--gpu"
                )

    def _check_use(self) -> None:
        """An option or a file that could change nothing is a mistake."""
        if not self._seen and len(self._all(RayTotals)) == len(self._findings):
            raise _no_gpu(self._findings[0])
        if (
            self._subject.link
            and not self._all(Transfer)
            and all(len(t.hosts) == 1 for t in self._all(Collective))
        ):
            raise InputError(
                "no file here measures a link; add what iperf3 printed, or leave it out", "--link"
            )
        if (node := self._roster.chosen) and not self._draft.node(node):
            problem = f"the cluster has no node {show(node)}, and no file here lists its GPUs"
            raise InputError(f"{problem}; check the name, or add the output of {QUERY}", "--node")

    def _set_regions(self) -> None:
        if not (region := self._subject.region):
            return
        chosen = self._roster.chosen
        if not chosen and not self._seen:
            raise InputError("no file here describes a node; name one with --node", "--region")
        for name in filter(None, (*self._seen, chosen)):
            if not chosen or name == chosen or not self._draft.node(name).get("region"):
                self._draft.set_node(name, "region", region)


def _no_gpu(finding: Finding) -> InputError:
    if isinstance(finding, RayTotals):
        problem = "Totals only do not say what GPUs each node has"
        return finding.refusal(f"{problem}; give the output of {ray_nodes.COMMAND}")
    problem = "That leaves a cluster's GPUs unknown"
    if isinstance(finding, RayNode):
        problem = "No living node in its list has a GPU"
    elif isinstance(finding, Collective):
        problem = "Its list of devices is not whole, which leaves the GPUs unknown"
        if flaw := all_reduce.flaw(finding):
            problem += f", and {flaw}"
    return finding.refusal(f"{problem}; add the output of {QUERY}, or name a spec to update with --into")
