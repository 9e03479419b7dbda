"""The parts that error messages share: values, suggestions and places."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from hetrl.errors import InputError

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 2
_BRIEF.maxstring = _BRIEF.maxother = 60
_LONGEST_SHOWN = 80


def show(value: object) -> str:
    """A value as a spec would spell it, cut short."""
    if value is None:
        return "an empty value"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and value.bit_length() > 1024:
        return "a number of over 300 digits"  # Python refuses to print the longest
    text = _BRIEF.repr(value)
    return text if len(text) <= _LONGEST_SHOWN else text[: _LONGEST_SHOWN - 3] + "..."


def either(choices: Iterable[object]) -> str:
    """Choices as `a, b or c`."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def line_numbers(numbers: Sequence[int]) -> str:
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def nearest(word: str, known: Iterable[str], *, cutoff: float = 0.0) -> str | None:
    """The known word that is spelled most like `word`, if any is as close as `cutoff` (0 to 1)."""
    folded = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word[:_LONGEST_SHOWN].casefold(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def field_path(*steps: object) -> str:
    """Keys and indexes as `nodes[1].gpu`."""
    parts = (f"[{step}]" if isinstance(step, int) else f".{_key(str(step))}" for step in steps if step != "")
    return "".join(parts).removeprefix(".")


def _key(key: str) -> str:
    return key if key.isprintable() and len(key) <= _LONGEST_SHOWN else show(key)


def unreadable(path: str, error: OSError | ValueError, wanted: str) -> InputError:
    reason = getattr(error, "strerror", None) or error
    problem = f"cannot be read ({reason}); give the path of {wanted}"
    return InputError(problem, source=path if path.isprintable() and path else show(path))


@contextmanager
def within(field: str = "", *, source: str = "") -> Iterator[None]:
    """Add a field and a source to any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise relocated(error, field, source) from None


def relocated(error: InputError, field: str, source: str = "") -> InputError:
    """An error from inside `field`, as seen from the document that holds it."""
    if error.source:  # it is about another file, such as a model's config.json
        return InputError(str(error), field, source)
    dot = "." if field and error.field and not error.field.startswith("[") else ""
    return InputError(error.problem, f"{field}{dot}{error.field}", source)
