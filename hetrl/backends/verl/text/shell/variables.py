"""A script's variables, and what is left of them after a branch that could go either way."""

from collections.abc import Collection, Sequence

from hetrl.backends.verl.text.unknown import MARK, reason_of, unknown, unpacked

Variables = dict[str, list[str]]
"""A plain variable is an array of one, and `@` holds the arguments."""

_VARIABLE, _UNSET = "the variable", "which the script does not set"


def unset(name: str, source: str, line: int) -> str:
    return unknown(f"{_VARIABLE} {name} at line {line}, {_UNSET}", source)


def is_unset(text: str) -> bool:
    return bool(MARK.fullmatch(text)) and reason_of(text).endswith(_UNSET)


def named(name: str, value: str) -> str:
    """With the variable's name in the reasons that name none yet."""

    def mark(reason: str, source: str) -> str:
        prefix = "" if reason.startswith(_VARIABLE) else f"{_VARIABLE} {name}, which comes from "
        return unknown(prefix + reason, source)

    return MARK.sub(lambda found: mark(*unpacked(found)), value)


def merged(outcomes: Sequence[Variables], arrays: Collection[str], doubt: str) -> Variables:
    variables = {}
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
        values = [outcome.get(name, []) for outcome in outcomes]
        if values.count(values[0]) == len(values):
            variables[name] = values[0]
        elif name in arrays:
            variables[name] = doubted(values, named(name, doubt))
        else:
            variables[name] = [_either(name, values, named(name, doubt))]
    return variables


def _either(name: str, values: list[list[str]], doubt: str) -> str:
    """Where they hold overrides, the keys are kept, so that only those keys are in doubt."""
    texts = ["".join(value) for value in values]
    if any("=" in text for text in texts):
        return " ".join(doubted([text.split() for text in texts], doubt))
    return unknown(reason_of(doubt), f"${name}")


def doubted(lists: Sequence[list[str]], doubt: str) -> list[str]:
    """The words of all the lists, with a mark after each that some list lacks."""
    common = set(lists[0]).intersection(*lists)
    others = dict.fromkeys(word for words in lists[1:] for word in words if word not in common)
    return [word if word in common else word + doubt for word in (*lists[0], *others)]
