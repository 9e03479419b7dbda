"""Turns the bytes of a JSON or YAML document, however it was saved, into plain data."""

import json
import re
from typing import Any

import yaml

from hetrl.errors import InputError
from hetrl.spec.limits import MIB, PLAN_SIZE, Size
from hetrl.spec.text_files import decode_text
from hetrl.spec.tree import json_tree, too_deep, too_many_values
from hetrl.spec.wording import show, within
from hetrl.spec.yaml_reader import read_yaml

_FENCE = re.compile(r"(\s*)```\w*")
_TIGHT_KEY = re.compile(r"(?:\s*|[\s-]*(?!\w+:\d+\s*$))([A-Za-z_]\w*):(?![\s/])[^:]+$")  # `- a100:0` is a GPU
_OPENS_LIKE_JSON = re.compile(r"\s*[{\[]")
_QUOTES_KEYS = re.compile(r'[\s\[]*{\s*"')
_KEY_OR_BRACE = re.compile(r'("(?:[^"\\]|\\.)*+")\s*(:)?|[{}]')


def parse_document(data: bytes, source: str, *, limit: Size = PLAN_SIZE) -> Any:
    """The document as dicts, lists and scalars; None if it is empty. `source` names it in errors."""
    with within(source=source):
        if len(data) > limit.bytes:
            raise InputError(f"larger than the limit of {limit.bytes // MIB} MiB; is it the right file?")
        if (text := decode_text(data)) is None:
            raise InputError("not readable as text; save it as YAML or JSON, in UTF-8")
        return json_tree(_parse(_unfenced(text), limit), limit.values)


def _unfenced(text: str) -> str:
    """Strip the ``` lines that come along from a chat or a README. Line numbers do not change."""
    opening = _FENCE.match(text)
    if opening and text.rstrip().endswith("\n```"):
        return opening[1] + text.rstrip()[opening.end() : -3]
    return text


def _parse(text: str, limit: Size) -> Any:
    json_error = None
    if _OPENS_LIKE_JSON.match(text):
        try:
            return _read_json(text, limit)
        except json.JSONDecodeError as error:
            json_error = error  # it may still be YAML, which allows bare words, comments and a last comma
    try:
        return read_yaml(text)
    except yaml.YAMLError as error:
        if json_error and _QUOTES_KEYS.match(text):
            raise _syntax_error("JSON", json_error.msg, text, json_error.lineno) from None
        raise _yaml_error(error, text) from None


def _read_json(text: str, limit: Size) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            _refuse_repeated_key(text)
        return table

    if text.count(",") > limit.values:  # known long before the values could be built
        raise too_many_values(limit.values)
    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise too_deep() from None
    except (InputError, json.JSONDecodeError):
        raise
    except ValueError:
        raise InputError("has a number with thousands of digits; give the real figure") from None


def _refuse_repeated_key(text: str) -> None:
    """Raise for a repeated key, with its line, which `json` does not give its hooks."""
    scopes: list[set[str]] = []
    for token in _KEY_OR_BRACE.finditer(text):
        if token[0] == "{":
            scopes.append(set())
        elif token[0] == "}":
            scopes.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in scopes[-1]:
                line = text.count("\n", 0, token.start()) + 1
                raise InputError(f"the key {show(key)} appears twice; remove one", f"line {line}")
            scopes[-1].add(key)


def _yaml_error(error: yaml.YAMLError, text: str) -> InputError:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may reach its own limit first
            return too_deep(f"line {error.problem_mark.line + 1}")
        # A key that lacks its space is read as text, and the parser stumbles only on the next line.
        line = error.problem_mark.line + 1
        for number, written in list(enumerate(text.split("\n", line)[:line], 1))[-2:]:
            if tight := _TIGHT_KEY.match(written):
                return InputError(
                    f"{show(written.strip())} needs a space after `{tight[1]}:`", f"line {number}"
                )
        return _syntax_error("YAML", str(error.problem), text, line)
    control = yaml.reader.Reader.NON_PRINTABLE.search(text)
    line = text.count("\n", 0, control.start() if control else 0) + 1
    return InputError("has a control character; remove it", f"line {line}")


def _syntax_error(language: str, problem: str, text: str, line: int) -> InputError:
    lines = text.rstrip().split("\n", line)
    line = min(line, len(lines))
    written = lines[line - 1]
    if language == "YAML" and written.lstrip(" ").startswith("\t"):
        remedy = "indent with spaces, not tabs"
    elif any(earlier.lstrip().startswith(("//", "/*")) for earlier in lines[:line]):
        remedy = "start comments with #"
    else:
        remedy = "check the indentation, brackets, commas and quotes up to there"
    return InputError(
        f"not valid {language} at {show(written.strip())} ({problem}); {remedy}", f"line {line}"
    )
