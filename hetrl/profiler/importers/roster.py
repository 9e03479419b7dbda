"""Which node each finding is about."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hetrl.nodes.matching import LABEL
from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.finding import Finding, some
from hetrl.profiler.importers.formats.ray_nodes import RayNode
from hetrl.spec.wording import show

_NAMELESS = "node"


class Roster:
    """The nodes of the spec and of the files, under all the names that they go by."""

    def __init__(self, draft: Draft, chosen: str | None) -> None:
        self._draft, self._chosen = draft, chosen
        self._aliases = {name.lower(): name for name in draft.machines}
        self._with_gpus = dict.fromkeys(name for name in draft.machines if draft.gpu_names(name))

    def match(self, host: str) -> str | None:
        if self._draft.node(host):
            return host
        return self._aliases.get(host.lower()) or self._aliases.get(_short(host).lower())

    @property
    def chosen(self) -> str | None:
        """The node that --node names, which may be a new one."""
        if not self._chosen or self._draft.node(self._chosen):
            return self._chosen
        return self._aliases.get(self._chosen.lower(), self._chosen)

    @property
    def is_empty(self) -> bool:
        return not self._with_gpus and not self._chosen

    def is_named(self, finding: Finding) -> bool:
        """Whether the user or the file says which node it is about."""
        return bool(self._chosen or self.match(finding.host))

    def enrol(self, name: str, aliases: Iterable[str] = (), *, has_gpus: bool = True) -> str:
        for alias in filter(None, (name, *aliases)):
            self._aliases.setdefault(alias.lower(), name)
        if has_gpus:
            self._with_gpus[name] = None
        return name

    def enrol_ray(self, nodes: Sequence[RayNode]) -> dict[str, RayNode]:
        """Under names by which `hetrl apply` finds them again: our label, or else Ray's own."""
        uses = Counter(alias for node in nodes for alias in {*_aliases(node)})
        is_alone = sum(node.gpus > 0 for node in nodes) == 1
        named: dict[str, RayNode] = {}
        for node in nodes:
            own = [alias for alias in _aliases(node) if uses[alias] == 1 and ":" not in alias]
            name = next((name for name in map(self.match, own) if name and name not in named), None)
            if is_alone and node.gpus and not name and (self._chosen or not _aliases(node)):
                name = self.home(node)
            name = name or next((alias for alias in own if alias not in named), None)
            name = name or f"{node.host or _NAMELESS}-{len(named)}"
            if _aliases(node) and name.lower() not in map(str.lower, own):
                remedy = f"for `hetrl apply`, start its Ray with --labels {LABEL}={name}"
                self._draft.notes.warn(name, "name", f"Ray does not know it by that name; {remedy}")
            named[self.enrol(name, own, has_gpus=node.gpus > 0)] = node
        return named

    def place(self, findings: Sequence[Finding]) -> list[str]:
        """The nodes of one-machine findings. They share one, unless one tool's name several hosts."""
        hosts = dict.fromkeys((found.tool, found.host) for found in findings if found.host)
        tools = Counter(tool for tool, _ in hosts)
        for tool, host in hosts:
            if tools[tool] > 1 or self.is_empty:
                self.enrol(self.match(host) or host, [_short(host)])
        return [
            self.enrol((tools[found.tool] > 1 and self.match(found.host)) or self.home(found))
            for found in findings
        ]

    def home(self, finding: Finding) -> str:
        if known := self.chosen or self.match(finding.host):
            return known
        if len(self._with_gpus) > 1:
            nodes = some(map(show, self._with_gpus))
            raise finding.refusal(
                f"It does not say which node that is; give --node with {nodes} or a new name"
            )
        return next(iter(self._with_gpus), _NAMELESS)


def _aliases(node: RayNode) -> list[str]:
    """Where our label is set, nothing else finds the node."""
    if label := node.labels.get(LABEL):
        return [label]
    return [name for name in (node.host, _short(node.host), node.address, node.id) if name]


def _short(host: str) -> str:
    return host if host[:1].isdigit() else host.partition(".")[0]
