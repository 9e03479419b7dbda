"""What the owner of an exported launch must see to, since no listed key can."""

import re
from collections.abc import Iterator

from hetrl.backends.verl import keys
from hetrl.backends.verl.changes import is_listed
from hetrl.backends.verl.text.arguments import Arguments
from hetrl.backends.verl.text.notes import Notes
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.values import plain
from hetrl.spec.plan import SavedLaunch
from hetrl.spec.wording import line_numbers
from hetrl.verl.placement import gpus_by_node

# In a line that is no comment, or in one of Slurm's.
_CHOOSES_GPUS = re.compile(
    r"[^#]*(?:\bray start\b|\bCUDA_VISIBLE_DEVICES=)|#SBATCH.*\s(?:--nodelist|-w|--constraint|-C)\b"
    r"|#SBATCH.*(?:gpu:|gpus[\w-]*[= ])[\w.-]+:\d"
)


def loose_ends(saved: SavedLaunch, arguments: Arguments) -> Iterator[str]:
    """`arguments` are those of the launch with its changes."""
    settings, changed = Settings(arguments, Notes()), [change.key for change in saved.changes]
    if (every := settings.peek(keys.SAVE_EVERY)) is None or (isinstance(every, int) and every <= 0):
        yield f"The launch sets no {keys.SAVE_EVERY}, so verl will save no model; set it, or use apply."
    for key, value in settings.given.items():
        if not is_listed(key) and (
            source := next((k for k in changed if f"${{{k}}}" in str(plain(value))), None)
        ):
            yield f"{key} is made from {source}, so it changes with that."
    if not (changed and arguments.script):
        return
    gpus = gpus_by_node(saved.placement)
    if lines := [at for at, line in enumerate(saved.text.split("\n"), 1) if _CHOOSES_GPUS.match(line)]:
        where = line_numbers(lines)
        needs = ", ".join(f"{count} on {node}" for node, count in gpus.most_common(4)) + ", ..." * (
            len(gpus) > 4
        )
        yield f"The script chose its GPUs at {where}; see that Ray now gets those of the plan: {needs}."
    if "#SBATCH" in saved.text and len(set(gpus.values())) > 1:
        yield "The plan's nodes are uneven, and #SBATCH asks each for as many GPUs as the largest has."
