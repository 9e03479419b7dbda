import codecs
import json

import pytest
import yaml

from hetrl.errors import InputError
from hetrl.spec import yaml_reader
from hetrl.spec.document import parse_document
from hetrl.spec.limits import MAX_DEPTH, MAX_LIST_ENTRIES, SPEC_SIZE, Size

DATA = {"name": "zürich", "nodes": [{"gpus": 8}]}
TEXTS = ["name: zürich\nnodes:\n  - gpus: 8\n", json.dumps(DATA, indent="\t", ensure_ascii=False)]


@pytest.fixture(autouse=True, params=["libyaml", "python"])
def _both_parsers(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml_reader, "_Parser", yaml.BaseLoader)


def parse(text):
    return parse_document(text.encode(), "spec")


@pytest.mark.parametrize("text", TEXTS, ids=["yaml", "json"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
def test_reads_any_encoding_with_crlf(text, encoding):
    assert parse_document(text.replace("\n", "\r\n").encode(encoding), "spec") == DATA


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("between: [no, on, null, true, 010, 1.10, 1]", ["no", "on", "null", "true", "010", "1.10", "1"]),
        ("a: [010, 1e3, 1_000, -2.5, 1e-6, '7', !!str 7]", [10, 1000.0, 1000, -2.5, 1e-6, "7", "7"]),
        (
            "a: [true, False, null, ~, no, 2025-01-02, 1:30]",
            [True, False, None, None, "no", "2025-01-02", "1:30"],
        ),
        (
            "training: {name: 1.10, b: {region: null}, c: 2.000}",
            {"name": 1.1, "b": {"region": None}, "c": 2.0},
        ),
        ("a: [&x {p: 1, q: 2}, {q: 3, <<: *x}]", [{"p": 1, "q": 2}, {"p": 1, "q": 3}]),
        ("a: {<<: [{p: 1}, {p: 2, q: 2}]}", {"p": 1, "q": 2}),
        ("a:\n\xa0\xa0b:\xa01", {"b": 1}),
        ('{"a": [1, 2,],}', [1, 2]),
        ("```yaml\na: 1\n```\n", 1),
        ("---\na: 1\n---\n", 1),
    ],
)
def test_reads_values_as_meant(text, expected):
    assert list(parse(text).values()) == [expected]


@pytest.mark.parametrize(
    ("text", "field", "words"),
    [
        ("a: 1\nb: 2\na: 3", "line 3", "'a' appears twice"),
        ('{"a": {"b": "{"},\n\t"b": 1,\n"\\u0061": 2}', "line 3", "'a' appears twice"),
        ("a: 1\n---\nb: 2", "line 3", "second YAML document"),
        ("a: !!python/object/apply:print [1]", "line 1", "not allowed"),
        ("a: !!binary aGk=", "line 1", "not allowed"),
        ("a: {gbps: 1,5}", "line 1", "'1,5' is an ambiguous number"),
        ('{"a": 1,024}', "line 1", "'1,024' is an ambiguous number"),
        ("a: [1, .nan]", "a[1]", "not a finite number"),
        ('{"a": {"b": -Infinity}}', "a.b", "not a finite number"),
        ('{"a": 1e999}', "a", "not a finite number"),
        ('{"a": "\\ud800"}', "a", "lone surrogate"),
        ('{"a": ' + "9" * 5000 + "}", "", "thousands of digits"),
        ("a: *x", "line 1", "'*x' has no finished anchor"),
        ("a: &x [*x]", "line 1", "'*x' has no finished anchor"),
        ("a: {<<: 1}", "line 1", "merges mappings"),
        ("a: {{b}}", "line 1", "key must be plain text"),
        ("a:\n\tb: 1", "line 2", "spaces, not tabs"),
        ("// note\n{\n'a': 1}", "line 3", "start comments with #"),
        ('{"a": 1\n "b": 2}', "line 2", "not valid JSON"),
        ("a: 1\nb: \x07", "line 2", "control character"),
    ],
    ids=lambda value: value[:20],
)
def test_refuses_with_the_place(text, field, words):
    with pytest.raises(InputError) as caught:
        parse(text)
    assert (caught.value.source, caught.value.field) == ("spec", field)
    assert words in caught.value.problem


@pytest.mark.parametrize(
    "data", [b"PK\x03\x04\x00\x00\x81", "a: é".encode() + b"\xe9", codecs.BOM_UTF16_LE + b"a"]
)
def test_refuses_what_is_not_text(data):
    with pytest.raises(InputError, match="not readable as text"):
        parse_document(data, "spec")


@pytest.mark.parametrize("core", ["1", "x"], ids=["json", "yaml"])
def test_depth_limit(core):
    assert parse("[" * MAX_DEPTH + core + "]" * MAX_DEPTH)
    for depth in (MAX_DEPTH + 1, 5000):
        with pytest.raises(InputError, match="more than 32 levels"):
            parse("[" * depth + core + "]" * depth)


def test_refuses_alias_bombs():
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 20))
    long_text = f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]"
    for text in ("\n".join(["a0: &a0 [x]", *levels]), long_text):
        with pytest.raises(InputError, match="aliases expand to more than 8 MiB"):
            parse(text)


def test_size_limits():
    with pytest.raises(InputError, match="limit of 4 MiB"):
        parse_document(b" " * (SPEC_SIZE.bytes + 1), "spec", limit=SPEC_SIZE)
    with pytest.raises(InputError, match="16,384 entries"):
        parse(json.dumps([0] * (MAX_LIST_ENTRIES + 1)))
    for text in (b"[1, 2, 3, 4, 5]", b"a: [1, 2, 3]"):
        with pytest.raises(InputError, match="more than 3 values"):
            parse_document(text, "spec", limit=Size(bytes=100, values=3))


def test_a_gpu_in_a_list_is_not_taken_for_a_key_that_lacks_its_space():
    with pytest.raises(InputError, match="not valid YAML"):
        parse_document(b"gpus:\n  - a100:0\n layers: 4\n", "plan.yaml", limit=SPEC_SIZE)
