"""Edits verl's overrides in a script, and leaves everything else as it was typed.

Bash has too many ways to pass a word along for each to be inverted. So edits are proposed from the text, the
most natural first, and the script is read again after each. One is kept if it brings the launch nearer to
what is wanted and alters nothing else that verl gets.
"""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import NamedTuple

from hetrl.backends.verl.text.arguments import (
    OVERRIDE,
    after_entry,
    count_chosen,
    interpret_script,
    launches_of,
)
from hetrl.backends.verl.text.placeholders import PLACEHOLDER, as_typed, is_known, unknown, unpacked
from hetrl.backends.verl.text.shell.slurm import resized
from hetrl.backends.verl.text.shell.tokens import Token, UnclosedError, pieces
from hetrl.errors import InputError

_WORD_MAY_END = re.compile(r"""(?<!\\)(?=(?:\\?["'])?(?:[\s;)}|&>]|\\\n|\Z))""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?[-=](.*))?\}")
_OWN_ARGUMENTS = re.compile(r'"?\$\{?[@*].*')


class _Span(NamedTuple):
    start: int
    end: int


class _Launch(NamedTuple):
    """What verl gets, without the reasons of its unknown parts, whose line numbers an edit can move."""

    words: list[str]
    env: dict[str, str]
    entry: str
    exits: int  # those met before it, as a script may check its own variables and stop
    chosen: bool  # whether it is the one to change
    callers: list[list[Token]]
    others: list[list[str]]  # the script's other commands


def rewrite(
    text: str, changes: Sequence[str], removed: Collection[str], nodes: int, gpus_per_node: int
) -> str:
    """Edit a script. Each change is an override that replaces those of its key. `removed` are keys.

    Exported variables and other launches follow the `#SBATCH` lines, where they take their sizes from Slurm.
    """
    before = [launch for launch in _launches(text) if launch.chosen]
    wanted = dict.fromkeys(removed) | {_key(change): change for change in changes}
    editor = _Editor(resized(text, nodes, gpus_per_node))
    editor.apply(_restoring(before, editor.chosen) | wanted)
    kept = [[(_others(each.words, wanted), each.exits) for each in side] for side in (before, editor.chosen)]
    if kept[0] != kept[1]:
        raise _refusal("its #SBATCH lines")
    return editor.text


def _restoring(before: list[_Launch], after: list[_Launch]) -> dict[str, str | None]:
    """The overrides that undo side effects of new `#SBATCH` lines, such as on a batch size per node."""
    old, new = (
        {_key(word): word for launch in launches for word in launch.words} for launches in (before, after)
    )
    return {key: old.get(key) for key in old | new if key and old.get(key) != new.get(key)}


class _Editor:
    def __init__(self, text: str) -> None:
        self.text = text
        self._launches = _launches(text)
        self._wanted: dict[str, str | None] = {}  # by key; None is no override

    @property
    def chosen(self) -> list[_Launch]:
        return [launch for launch in self._launches if launch.chosen]

    def apply(self, wanted: dict[str, str | None]) -> None:
        self._wanted = dict(wanted)
        self._force(wanted, most=1)
        for key, change in self._wanted.items():
            while self._stale(self._launches, [key]) and self._take(_in_place(self.text, key, change), key):
                pass
            if change is None and self._stale(self._launches, [key]):
                raise _refusal(key)
        self._force([key for launch in self.chosen for key in self._missing(launch)], most=0)
        for at in range(len(self.chosen)):
            launch = self.chosen[at]
            missing = self._missing(launch)
            if missing and not self._take(_additions(self.text, launch, list(missing.values()))):
                raise _refusal(next(iter(missing)))
        if left := [key for launch in self.chosen for key in self._missing(launch)]:
            raise _refusal(left[0])

    def _force(self, keys: Iterable[str], most: int) -> None:
        """Use `++key` where Hydra would refuse `+key` as present, or `key` as deleted."""
        for key in keys:
            change = self._wanted[key]
            given = max((_giving(key, launch.words) for launch in self.chosen), key=len, default=[])
            if change and len(given) > most and (change[0] == "+" or given[-1][0] == "~"):
                self._wanted[key] = "++" + change.lstrip("+")

    def _stale(self, launches: list[_Launch], keys: Collection[str]) -> int:
        """How many overrides of these keys are not yet as wanted."""
        words = (word for launch in launches if launch.chosen for word in launch.words if _key(word) in keys)
        return sum(word.replace(unknown(""), "") != self._wanted[_key(word)] for word in words)

    def _missing(self, launch: _Launch) -> dict[str, str]:
        """The changes that are not yet the last override of their key."""
        changes = ((key, change) for key, change in self._wanted.items() if change)
        return {key: change for key, change in changes if _giving(key, launch.words)[-1:] != [change]}

    def _distance(self, launches: list[_Launch]) -> tuple[int, int, int]:
        chosen = [launch for launch in launches if launch.chosen]
        missing = sum(len(self._missing(launch)) for launch in chosen)
        return self._stale(launches, self._wanted), missing, sum(_runs(launch.words) for launch in chosen)

    def _fixed(self, launches: list[_Launch], key: str) -> list[_Launch]:
        """All that must stay as it is. Other commands may follow a pool's size, as `ray start` should."""
        free = key.endswith((".nnodes", ".n_gpus_per_node"))
        return [
            each._replace(
                words=_others(each.words, self._wanted if each.chosen else ()),
                callers=[],
                others=[] if free else each.others,
            )
            for each in launches
        ]

    def _take(self, proposals: Iterable[str], key: str = "") -> bool:
        """Accept the first proposal that improves one count of `_distance` and worsens none."""
        fixed, distance, tried = self._fixed(self._launches, key), self._distance(self._launches), {self.text}
        for text in proposals:
            if text in tried:
                continue
            tried.add(text)
            with suppress(InputError):
                launches = _launches(text)
                left = self._distance(launches)
                if (
                    self._fixed(launches, key) == fixed
                    and left != distance
                    and all(map(int.__le__, left, distance))
                ):
                    self.text, self._launches = text, launches
                    return True
        return False


def _refusal(what: str) -> InputError:
    return InputError(
        f"the script cannot be edited to change {what} and nothing else; give its overrides as a list"
    )


def _launches(text: str) -> list[_Launch]:
    def bare(word: str) -> str:
        return PLACEHOLDER.sub(lambda placeholder: unknown("", unpacked(placeholder)[1]), word)

    script = interpret_script(text)
    commands, launches = launches_of(script), []
    others = [list(map(bare, each.words)) for each in script.commands if each not in commands]
    for at, command in enumerate(commands):
        words, env, entry, *_ = after_entry(command.wrapper + command.words, command.env)
        env = {name: bare(value) for name, value in env.items()}
        exits = sum(other.words[0] == "exit" for other in script.commands[: script.commands.index(command)])
        chosen = at < count_chosen(commands) or command.callers == commands[0].callers  # as a loop repeats it
        launches.append(
            _Launch(list(map(bare, words)), env, bare(entry), exits, chosen, command.callers, others)
        )
    return launches


def _key(word: str) -> str:
    """The key of an override, or an empty string for any other word."""
    found = OVERRIDE.fullmatch(word.partition("\0")[0])
    return found["key"] if found and (found["value"] is not None or found["sign"] == "~") else ""


def _others(words: list[str], keys: Collection[str]) -> list[str]:
    return [word for word in words if _key(word) not in keys]


def _giving(key: str, words: list[str]) -> list[str]:
    """The overrides of the key, or of a dictionary that holds it."""
    return [
        word for word in words if word.lstrip("+~")[:1] == key[0] and f"{key}.".startswith(f"{_key(word)}.")
    ]


def _runs(words: list[str]) -> int:
    """Count the runs of overrides between options. Hydra accepts only one."""
    kinds = (word.startswith("-") for word in words if word.startswith("-") or _key(word))
    return max(1, sum(not is_option for is_option, _ in groupby(kinds)))


def _in_place(text: str, key: str, change: str | None) -> Iterator[str]:
    spans = list(_typed(text, key))
    if change is None:
        return (edited for span in spans for edited in _deletions(text, span))
    return chain(
        (edited for span in spans for edited in _through_variables(text, span, change)),
        (_put(text, span, spelt(change)) for span in spans for spelt in _spellings(text, span)),
    )


def _typed(text: str, key: str) -> Iterator[_Span]:
    """Where overrides of the key may be typed, without the quotes around them."""
    name = re.escape(key)
    for found in re.finditer(rf"(?<![\w.~/@+])(?:\+{{0,2}}{name}=|~{name}(?![\w.]))", text):
        start = found.start()
        yield _Span(start, _word_end(text, start))
        if (quote := text[start - 1 : start]) in ("'", '"') and (end := text.find(quote, start)) > 0:
            yield _Span(start, end)


def _word_end(text: str, start: int) -> int:
    """Find the end of a word that may be inside a string: where its quotes and braces are all closed."""
    for found in islice(_WORD_MAY_END.finditer(text, start), 200):
        word = text[start : found.start()].replace('\\"', '"')
        with suppress(UnclosedError):
            parts = list(pieces(word, quoted=False))
            if parts.count("{") <= parts.count("}"):
                return found.start()
    return start


def _with_quotes(text: str, span: _Span) -> _Span:
    quoted = text[span.start - 1 : span.start] + text[span.end : span.end + 1] in ("''", '""')
    return _Span(span.start - quoted, span.end + quoted)


def _put(text: str, span: _Span, new: str) -> str:
    return text[: span.start] + new + text[span.end :]


def _deletions(text: str, span: _Span) -> Iterator[str]:
    """Propose deletions of a word, with the whitespace after it if its line goes on, or else before it."""
    for start, end in (_with_quotes(text, span), span):
        before, after = text[:start], text[end:]
        gap = re.match(r"(?:\n\\|\s)*", before[::-1])
        assert gap
        if re.match(r"[ \t]+[^\s\\]", after):
            yield before + after.lstrip(" \t")
        yield before[: start - gap.end()] + after
        yield before + after


def _through_variables(text: str, span: _Span, change: str) -> Iterator[str]:
    """Propose edits to the literal from which the override's variable gets its value."""
    head, _, value = change.partition("=")
    equals = text.find("=", *span)
    if equals < 0 or not is_known(value) or "$" not in text[equals : span.end]:
        return
    for literal in _literals(text, _Span(equals + 1, span.end), set()):
        for spelt in (_quoted(value), _in_double_quotes(value)):
            edits = sorted([(literal, spelt), (_Span(span.start, equals), head)])
            yield _put(_put(text, *edits[1]), *edits[0])


def _literals(text: str, span: _Span, seen: set[str]) -> Iterator[_Span]:
    """The literals that a value may come from, through variables and their defaults."""
    if (inner := _Span(span.start + 1, span.end - 1)).start <= inner.end and _with_quotes(
        text, inner
    ) == span:
        span = inner
    if found := _VARIABLE.fullmatch(text, *span):
        name = found[1] or found[2]
        if name not in seen:
            seen.add(name)
            assignments = list(re.finditer(rf"(?<![\w.]){name}:?=", text))
            for assignment in reversed(assignments):
                yield from _literals(text, _Span(assignment.end(), _word_end(text, assignment.end())), seen)
        if found[3]:
            yield from _literals(text, _Span(*found.span(3)), seen)
    elif re.fullmatch(r"[^$`]+", text[span.start : span.end]):
        yield span


def _additions(text: str, launch: _Launch, changes: list[str]) -> Iterator[str]:
    """Propose insertions at the end of the command, or else after one of its overrides."""
    direct, *indirect = (
        [
            (_Span(word.end - len(word.text), word.end), [" \\\n"])
            for word in reversed(words)
            if text.endswith(word.text, 0, word.end) and not _OWN_ARGUMENTS.fullmatch(word.text)
        ]
        for words in launch.callers
    )
    typed = (
        (each, ["\n", " \\\n", " "])
        for key in filter(None, map(_key, reversed(launch.words)))
        for span in reversed(list(_typed(text, key)))
        for each in (_with_quotes(text, span), span)
    )
    for span, separators in chain(direct[:8], islice(typed, 16), *(words[:2] for words in indirect)):
        for spelt in _spellings(text, span):
            for separator in separators:
                gap = separator + _indentation(text, span.start) * separator.endswith("\n")
                yield _put(text, _Span(span.end, span.end), "".join(gap + spelt(each) for each in changes))


def _indentation(text: str, at: int) -> str:
    """The indentation of the line at `at`, one level deeper if a command or a list starts on it."""
    *earlier, line = text[:at].split("\n")
    blanks = line[: len(line) - len(line.lstrip())]
    goes_on = not line.strip(" \t\"'") or (earlier and earlier[-1].endswith("\\"))
    return blanks if goes_on else blanks + ("\t" if "\t" in blanks else "    ")


def _spellings(text: str, span: _Span) -> list[Callable[[str], str]]:
    """The ways to type an override: as a word, in a string, and in a string that a shell reads again."""
    strings = {'"': _in_double_quotes, "'": lambda word: word.replace("'", r"'\''")}
    around = strings.get(text[span.start - 1 : span.start])
    return [
        *([around] if around else []),
        _as_word,
        *strings.values(),
        *(lambda change, inside=inside: inside(_as_word(change)) for inside in strings.values()),
        lambda change: shlex.quote(_as_word(change)),
    ]


def _as_word(change: str) -> str:
    head, equals, value = change.partition("=")
    return head + equals + (value and _quoted(value))


def _quoted(value: str) -> str:
    return shlex.quote(value) if is_known(value) and "'" not in value else f'"{_in_double_quotes(value)}"'


def _in_double_quotes(text: str) -> str:
    return as_typed(re.sub(r'[$`"\\]', r"\\\g<0>", text))
