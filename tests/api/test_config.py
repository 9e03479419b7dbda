import json
from pathlib import Path

import pytest
import yaml

from hetrl.api.config import load_config, read_token
from hetrl.errors import InputError
from tests.api.serving import TOKEN

FIXTURE = Path(__file__).parents[1] / "fixtures/service-v1.yaml"
LAB = {"address": "http://127.0.0.1:8265", "runs_folder": "/runs"}


def test_version_1_opens_whole(monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", TOKEN)
    assert load_config(FIXTURE).model_dump(exclude_unset=True) == yaml.safe_load(FIXTURE.read_text())


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"format_version": 2}, "upgrade HetRL"),
        ({"dataset": {}}, "'datasets'"),
        ({"nodes": []}, "this is a cluster, not a config"),
        ({"datasets": {"a": "rows.jsonl"}}, "datasets.a: 'rows.jsonl' is not an absolute path"),
        ({"reward_functions": {"a": "mine.py:reward"}}, "reward_functions.a: 'mine.py' is not an absolute"),
        ({"models": {"a": None}}, "models.a"),
        ({"ray_clusters": {"lab": {"address": LAB["address"]}}}, "ray_clusters.lab.runs_folder: missing"),
        ({"ray_clusters": {"lab": LAB | {"address": "127.0.0.1:6379"}}}, "the URL of Ray's dashboard"),
        ({"ray_clusters": {"lab": LAB | {"address": "http://127.0.0.1:x"}}}, "the URL of Ray's dashboard"),
        ({"ray_clusters": {"lab": LAB | {"address": f"http://me:{TOKEN}@127.0.0.1"}}}, "password"),
        ({"ray_clusters": {"lab": LAB | {"token_variable": TOKEN}}}, "holds no token"),
    ],
)
def test_a_mistake_names_its_field_and_no_secret(tmp_path, document, words):
    (tmp_path / "service.json").write_text(json.dumps(document))
    with pytest.raises(InputError) as refused:
        load_config(tmp_path / "service.json")
    assert words in str(refused.value)
    assert TOKEN not in str(refused.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_comes_before_the_variable(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HETRL_TOKEN", TOKEN.upper())
    (tmp_path / "token").write_text(f"{TOKEN}\r\n", encoding)
    assert (read_token(str(tmp_path / "token")), read_token(None)) == (TOKEN, TOKEN.upper())


@pytest.mark.parametrize("token", ["", "short", f"{TOKEN} {TOKEN}", f"{TOKEN}é"])
def test_a_weak_or_garbled_token_is_refused(monkeypatch, token):
    monkeypatch.setenv("HETRL_TOKEN", token)
    with pytest.raises(InputError, match="HETRL_TOKEN: a token is 16 to"):
        read_token(None)
