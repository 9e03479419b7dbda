"""A plan on one screen."""

from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from hetrl.report.devices import devices_of
from hetrl.report.headroom import headroom
from hetrl.report.limits import idle_lines, limits_line, link_lines
from hetrl.report.placement import placement
from hetrl.report.summary import summary
from hetrl.report.text import GAP, LABEL_WIDTH, line, paragraph
from hetrl.report.timeline import timeline
from hetrl.spec.plan import Plan

SCREEN_ROWS = 48
_BOTTLENECK_ROWS, _LINK_ROWS, _IDLE_ROWS = 3, 3, 4


class PlanView:
    """An evaluated plan. Its figures take a bounded number of rows, and its assumptions get the rest."""

    def __init__(self, plan: Plan, memory: RenderableType | None = None) -> None:
        """`memory` stands in for the fullest GPU of each type."""
        if plan.estimate is None:
            raise ValueError("only an evaluated plan has a view")
        self._plan, self._estimate, self._memory = plan, plan.estimate, memory

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        plan, estimate, width = self._plan, self._estimate, options.max_width
        devices = devices_of(plan.cluster)
        figures = Group(
            *(summary(plan, estimate), ""),
            *(placement(plan.tasks, devices), ""),
            *(timeline(estimate), ""),
            *(self._memory or headroom(estimate, devices), ""),
            *_titled("Bottleneck", _wrapped(console, estimate.bottleneck, width)[:_BOTTLENECK_ROWS]),
            *_titled(
                "Limited by", _wrapped(console, words, width) if (words := limits_line(estimate)) else []
            ),
            *_titled("Links", _first_that_fit([[line(own)] for own in link_lines(estimate)], _LINK_ROWS)),
            *_titled(
                "Idle",
                _first_that_fit([_wrapped(console, own, width) for own in idle_lines(estimate)], _IDLE_ROWS),
            ),
        )
        yield figures
        room = SCREEN_ROWS - len(console.render_lines(figures, options))
        if plan.search and plan.search.moved:  # it was asked for, so it may go past the screen
            moved = [row for words in plan.search.moved for row in _wrapped(console, words, width)]
            yield from _titled("Moved", moved)
            room = max(1, room - len(moved))
        sentences = [_wrapped(console, sentence, width) for sentence in estimate.assumptions]
        yield from _titled("Assumed", _first_that_fit(sentences, room))


def _wrapped(console: Console, sentence: str, width: int) -> list[Text]:
    return list(paragraph(sentence).wrap(console, max(1, width - LABEL_WIDTH - GAP)))


def _titled(title: str, rows: Sequence[Text]) -> Iterator[Text]:
    for index, row in enumerate(rows):
        row.rstrip()
        yield Text.assemble((("" if index else title).ljust(LABEL_WIDTH + GAP), "bold"), row, no_wrap=True)


def _first_that_fit(sentences: Sequence[list[Text]], room: int) -> list[Text]:
    if sum(map(len, sentences)) <= room:
        return [row for sentence in sentences for row in sentence]
    rows: list[Text] = []
    shown = 0
    while len(rows) + len(sentences[shown]) < room:
        rows += sentences[shown]
        shown += 1
    return [*rows, line(f"+{len(sentences) - shown} more, in the plan's JSON", "dim")]
