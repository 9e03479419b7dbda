"""A script's variables, and what is left of them after a branch that could go either way."""

from collections.abc import Sequence

from hetrl.verl.text.unknown import MARK, reason_of, unknown

Variables = dict[str, list[str]]
"""A plain variable is an array of one, and `@` holds the arguments."""

_VARIABLE, _UNSET = "the variable", "which the script does not set"


def unset(name: str, line: int) -> str:
    return unknown(f"{_VARIABLE} {name} at line {line}, {_UNSET}")


def is_unset(text: str) -> bool:
    return bool(MARK.fullmatch(text)) and reason_of(text).endswith(_UNSET)


def named(name: str, value: str) -> str:
    """With the variable's name in the reasons that name none yet."""

    def mark(reason: str) -> str:
        return unknown(
            reason if reason.startswith(_VARIABLE) else f"{_VARIABLE} {name}, which comes from {reason}"
        )

    return MARK.sub(lambda found: mark(reason_of(found[0])), value)


def merged(outcomes: Sequence[Variables], doubt: str) -> Variables:
    variables = {}
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
        values = [outcome.get(name, []) for outcome in outcomes]
        variables[name] = (
            values[0] if values.count(values[0]) == len(values) else _either(values, named(name, doubt))
        )
    return variables


def _either(values: list[list[str]], doubt: str) -> list[str]:
    """Where they hold overrides, the keys are kept, so that only those keys are in doubt."""
    if any(len(value) > 1 for value in values):
        return doubted(values, doubt)
    texts = ["".join(value) for value in values]
    if any("=" in text for text in texts):
        return [" ".join(doubted([text.split() for text in texts], doubt))]
    return [doubt]


def doubted(lists: Sequence[list[str]], doubt: str) -> list[str]:
    """The words of all the lists, with a mark after each that some list lacks."""
    common = set(lists[0]).intersection(*lists)
    others = dict.fromkeys(word for words in lists[1:] for word in words if word not in common)
    return [word if word in common else word + doubt for word in (*lists[0], *others)]
