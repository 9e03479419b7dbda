"""The sizes in a script's `#SBATCH` lines."""

import re

_LINE = re.compile(r"^#SBATCH[^#\n]*", re.M)
_TYPE = r"(?:[\w.-]+:)?"
_IS = r"""[= ]+["']?"""
_OPTIONS = {
    "nodes": rf"--nodes{_IS}|-N *",
    "gpus_per_node": rf"(?:--gpus-per-node{_IS}|--gres{_IS}(?:\S+,)?gpu:){_TYPE}",
    "gpus": rf"(?:--gpus{_IS}|-G *){_TYPE}",
    "gpus_per_task": rf"--gpus-per-task{_IS}{_TYPE}",
    "tasks": rf"--ntasks{_IS}|-n *",
    "tasks_per_node": rf"--ntasks-per-node{_IS}",
}
_SIZES = {
    size: re.compile(rf"""(\s(?:{option}))(\d{{1,9}})(?:-\d+)?(?![^\s,"'])""")
    for size, option in _OPTIONS.items()
}
_VARIABLES = {
    "SLURM_NNODES": "nodes",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_GPUS_PER_NODE": "gpus_per_node",
    "SLURM_GPUS_ON_NODE": "gpus_per_node",
    "SLURM_GPUS": "gpus",
    "SLURM_NTASKS": "tasks",
}


def slurm_variables(script: str) -> dict[str, str]:
    """The variables that Slurm would set for this script."""
    sizes = _sizes(script)
    return {name: str(sizes[size]) for name, size in _VARIABLES.items() if size in sizes}


def resized(script: str, nodes: int, gpus_per_node: int) -> str:
    """The script, asking Slurm for these sizes in the form that it had."""
    old = _sizes(script)
    new = {"nodes": nodes, "gpus_per_node": gpus_per_node, "gpus": nodes * gpus_per_node}
    if old.get("tasks") == old.get("nodes", 1) or old.get("tasks_per_node") == 1:
        new |= {"tasks": nodes, "gpus_per_task": gpus_per_node}
    elif old.get("gpus_per_task") == 1:
        new |= {"tasks": nodes * gpus_per_node, "tasks_per_node": gpus_per_node}

    def edited(found: re.Match[str]) -> str:
        line = found[0]
        for size, count in new.items():
            line = _SIZES[size].sub(rf"\g<1>{count}", line)
        return line

    if "nodes" not in old and nodes > 1:
        script = _LINE.sub(rf"#SBATCH --nodes={nodes}\n\g<0>", script, count=1)
    return _LINE.sub(edited, script)


def _sizes(script: str) -> dict[str, int]:
    header = "\n".join(_LINE.findall(script))
    return {size: int(found[2]) for size, option in _SIZES.items() for found in option.finditer(header)}
