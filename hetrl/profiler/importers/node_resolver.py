"""Decides which node each tool result describes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hetrl.nodes.matching import LABEL
from hetrl.profiler.importers.cluster_builder import ClusterBuilder
from hetrl.profiler.importers.formats.ray_nodes import RayNode
from hetrl.profiler.importers.tool_output import ToolResult, some
from hetrl.spec.wording import show

_DEFAULT_NAME = "node"


class NodeResolver:
    """The nodes of the spec and of the files, under all the names that they go by."""

    def __init__(self, builder: ClusterBuilder, chosen: str | None) -> None:
        self._builder, self._chosen = builder, chosen
        self._aliases = {name.lower(): name for name in builder.machines}
        self._with_gpus = dict.fromkeys(name for name in builder.machines if builder.gpu_names(name))

    def match(self, host: str) -> str | None:
        if self._builder.node(host):
            return host
        return self._aliases.get(host.lower()) or self._aliases.get(_short(host).lower())

    @property
    def chosen(self) -> str | None:
        """The node that --node names, which may be a new one."""
        if not self._chosen or self._builder.node(self._chosen):
            return self._chosen
        return self._aliases.get(self._chosen.lower(), self._chosen)

    @property
    def is_empty(self) -> bool:
        return not self._with_gpus and not self._chosen

    def is_named(self, result: ToolResult) -> bool:
        """Whether the user or the file says which node it is about."""
        return bool(self._chosen or self.match(result.host))

    def register(self, name: str, aliases: Iterable[str] = (), *, has_gpus: bool = True) -> str:
        for alias in filter(None, (name, *aliases)):
            self._aliases.setdefault(alias.lower(), name)
        if has_gpus:
            self._with_gpus[name] = None
        return name

    def register_ray(self, nodes: Sequence[RayNode]) -> dict[str, RayNode]:
        """Register Ray's nodes under names that `hetrl apply` can match: our label, or else Ray's own."""
        uses = Counter(alias for node in nodes for alias in {*_aliases(node)})
        is_alone = sum(node.gpus > 0 for node in nodes) == 1
        named: dict[str, RayNode] = {}
        for node in nodes:
            own = [alias for alias in _aliases(node) if uses[alias] == 1 and ":" not in alias]
            name = next((name for name in map(self.match, own) if name and name not in named), None)
            if is_alone and node.gpus and not name and (self._chosen or not _aliases(node)):
                name = self.default_node(node)
            name = name or next((alias for alias in own if alias not in named), None)
            name = name or f"{node.host or _DEFAULT_NAME}-{len(named)}"
            if _aliases(node) and name.lower() not in map(str.lower, own):
                remedy = f"for `hetrl apply`, start its Ray with --labels {LABEL}={name}"
                self._builder.notes.warn(name, "name", f"Ray does not know it by that name; {remedy}")
            named[self.register(name, own, has_gpus=node.gpus > 0)] = node
        return named

    def place(self, results: Sequence[ToolResult]) -> list[str]:
        """Assign single-machine results to nodes. They share one, unless one tool names several hosts."""
        hosts = dict.fromkeys((found.tool, found.host) for found in results if found.host)
        tools = Counter(tool for tool, _ in hosts)
        for tool, host in hosts:
            if tools[tool] > 1 or self.is_empty:
                self.register(self.match(host) or host, [_short(host)])
        return [
            self.register((tools[found.tool] > 1 and self.match(found.host)) or self.default_node(found))
            for found in results
        ]

    def default_node(self, result: ToolResult) -> str:
        if known := self.chosen or self.match(result.host):
            return known
        if len(self._with_gpus) > 1:
            nodes = some(map(show, self._with_gpus))
            raise result.refusal(
                f"It does not say which node that is; give --node with {nodes} or a new name"
            )
        return next(iter(self._with_gpus), _DEFAULT_NAME)


def _aliases(node: RayNode) -> list[str]:
    """The names that match a Ray node. If it has our label, only that does."""
    if label := node.labels.get(LABEL):
        return [label]
    return [name for name in (node.host, _short(node.host), node.address, node.id) if name]


def _short(host: str) -> str:
    return host if host[:1].isdigit() else host.partition(".")[0]
