"""Tells what a file is by what it holds. The record of a terminal may hold several things."""

from collections.abc import Callable, Iterable

from hetrl.errors import InputError
from hetrl.profiler.importers.finding import QUERY, Finding
from hetrl.profiler.importers.formats import iperf, nccl, ray_nodes, ray_totals, smi_csv, smi_topo
from hetrl.profiler.importers.printout import Printout, read_printouts
from hetrl.spec.wording import either

_PARSERS: tuple[Callable[[Printout], Iterable[Finding]], ...] = (
    smi_csv.parse,
    smi_topo.parse,
    nccl.parse,
    iperf.parse,
    ray_nodes.parse,
    ray_totals.parse,
)
_COMMANDS = QUERY, "`nvidia-smi topo -m`", nccl.COMMAND, iperf.COMMAND, ray_nodes.COMMAND


def read_findings(path: str) -> list[Finding]:
    printouts = read_printouts(path)
    try:
        findings = [found for printout in printouts for parse in _PARSERS for found in parse(printout)]
    except InputError as error:
        raise InputError(error.problem, error.field, path) from None
    if not findings:
        raise InputError(_why_not([line for printout in printouts for line in printout.lines]), source=path)
    return findings


def _why_not(lines: list[str]) -> str:
    if any(line.lstrip().startswith(("nodes:", '"nodes":', '{"nodes":')) for line in lines):
        return "looks like a cluster spec; to update it, give it with --into"
    problem = "holds no table or result that HetRL reads" if any(lines) else "is empty"
    return f"{problem}; give the output of {either(_COMMANDS)}"
