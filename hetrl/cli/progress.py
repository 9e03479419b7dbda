"""A progress line for the search, shown when standard error is a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner

from hetrl.report.summary import progress_line
from hetrl.solver.budget import Progress


@contextmanager
def live_progress() -> Iterator[Callable[[Progress], None] | None]:
    """Yield a callback that stores the latest progress. Another thread draws it a few times a second."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return

    console = Console(stderr=True)
    spinner = Spinner("line" if console.options.ascii_only else "dots", style="cyan")
    started, latest = time.monotonic(), Progress("starting", 0, None)

    def note(progress: Progress) -> None:
        nonlocal latest
        latest = progress

    def draw() -> Spinner:
        spinner.update(text=progress_line(latest, time.monotonic() - started))
        return spinner

    with Live(get_renderable=draw, console=console, refresh_per_second=8, transient=True):
        yield note
