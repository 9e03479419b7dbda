"""A script's variables, and what is left of them after a branch that could go either way."""

from collections.abc import Collection, Sequence

from hetrl.backends.verl.text.placeholders import PLACEHOLDER, reason_of, unknown, unpacked

Variables = dict[str, list[str]]
"""A plain variable is an array of one, and `@` holds the arguments."""

_VARIABLE, _UNSET = "the variable", "which the script does not set"


def unset(name: str, source: str, line: int) -> str:
    return unknown(f"{_VARIABLE} {name} at line {line}, {_UNSET}", source)


def is_unset(text: str) -> bool:
    return bool(PLACEHOLDER.fullmatch(text)) and reason_of(text).endswith(_UNSET)


def named(name: str, value: str) -> str:
    """Add the variable's name to the placeholders in `value` that name no variable yet."""

    def placeholder(reason: str, source: str) -> str:
        prefix = "" if reason.startswith(_VARIABLE) else f"{_VARIABLE} {name}, which comes from "
        return unknown(prefix + reason, source)

    return PLACEHOLDER.sub(lambda found: placeholder(*unpacked(found)), value)


def merged(outcomes: Sequence[Variables], arrays: Collection[str], uncertainty: str) -> Variables:
    variables = {}
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
        values = [outcome.get(name, []) for outcome in outcomes]
        if values.count(values[0]) == len(values):
            variables[name] = values[0]
        elif name in arrays:
            variables[name] = mark_uncertain(values, named(name, uncertainty))
        else:
            variables[name] = [_either(name, values, named(name, uncertainty))]
    return variables


def _either(name: str, values: list[list[str]], uncertainty: str) -> str:
    """Merge a variable's values from several branches. Overrides keep their keys; only values are unknown."""
    texts = ["".join(value) for value in values]
    if any("=" in text for text in texts):
        return " ".join(mark_uncertain([text.split() for text in texts], uncertainty))
    return unknown(reason_of(uncertainty), f"${name}")


def mark_uncertain(lists: Sequence[list[str]], uncertainty: str) -> list[str]:
    """The words of all the lists, with a placeholder after each word that some list lacks."""
    common = set(lists[0]).intersection(*lists)
    others = dict.fromkeys(word for words in lists[1:] for word in words if word not in common)
    return [word if word in common else word + uncertainty for word in (*lists[0], *others)]
