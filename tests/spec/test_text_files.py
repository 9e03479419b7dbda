import pytest

from hetrl.spec.text_files import decode_text, read_lines

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
WESTERN = ["zürich", "São Paulo", "é", "ÉÈ", "€5", "“x”", "°C", "Köln\u2013Süd", "a\xa0b"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_a_short_file_keeps_its_characters(encoding):
    for name in WESTERN + ["東京", "Москва", "🙂"] * (encoding in UNICODE):
        for text in (f"region: {name}", f'{{"name": "{name}"}}\r\n', f"# coding: latin-1\nname: {name}\n"):
            assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_late(encoding):
    text = "# padding\n" * 50_000 + "region: zürich\n"
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize(
    "start", ["plain\n", "\x1b[36m(TaskRunner pid=7)\x1b[0m Loading the model: 1%\n", "█ step 1\n"]
)
def test_a_long_log_is_decoded_by_its_start(tmp_path, start, encoding):
    (tmp_path / "log").write_text(start * 20_000 + "zürich █\n", encoding)
    first, *_, last = read_lines(str(tmp_path / "log"))
    assert (first, last) == (start, "zürich █\n")
