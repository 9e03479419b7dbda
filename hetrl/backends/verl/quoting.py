"""Values as Hydra's override grammar spells them."""

import re

_PLAIN = re.compile(r"(?!(?i:true|false|null|inf|nan)\Z)[A-Za-z/][\w./-]*", re.ASCII)
# In both grammars a backslash is special only in a run that leads up to what it could escape.
_INTERPOLATION = re.compile(r"(\\*)\$\{")
_QUOTE_OR_END = re.compile(r"(\\*)('|\Z)")


def quoted(text: str) -> str:
    """What Hydra and then OmegaConf read as this very text."""
    if _PLAIN.fullmatch(text):
        return text
    text = _INTERPOLATION.sub(r"\1\1\\${", text)
    return "'" + _QUOTE_OR_END.sub(lambda found: 2 * found[1] + (found[2] and "\\'"), text) + "'"


def spelt(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelt(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(spelt, value))}]"
    if isinstance(value, str):
        return quoted(value)
    return "null" if value is None else str(value)
