import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
import pytest

from hetrl.errors import InputError
from hetrl.spec.model_source import load_model, model_location, resolve_model

TINY = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 256,
}
Handler = Callable[[httpx2.Request], httpx2.Response]
ServeHub = Callable[[Handler], None]


@pytest.fixture(autouse=True)
def serve_hub(monkeypatch: pytest.MonkeyPatch) -> ServeHub:
    """Puts a handler in the hub's place. Until a test gives one, any request fails the test."""

    def serve(handler: Handler) -> None:
        client = httpx2.Client(transport=httpx2.MockTransport(handler))
        monkeypatch.setattr(huggingface_hub, "get_session", lambda: client)

    serve(lambda request: pytest.fail(f"asked the hub for {request.url}"))
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    return serve


def save(folder: Path, config: dict[str, Any] = TINY, encoding: str = "utf-8") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding=encoding)
    return folder


def refusal(value: Any, folder: Path | None) -> str:
    with pytest.raises(InputError) as caught:
        resolve_model(value, folder=folder)
    return str(caught.value)


def no_network(request: httpx2.Request) -> httpx2.Response:
    raise httpx2.ConnectError("no route", request=request)


def test_a_catalog_name_stays_as_it_was_typed(tmp_path: Path) -> None:
    assert resolve_model(" qwen3-8b-base ", folder=tmp_path) == "qwen3-8b-base"
    model = load_model("qwen3-8b-base")
    assert (model.name, model.layers) == ("qwen3-8b-base", 36)


@pytest.mark.parametrize(
    ("typed", "location"),
    [
        ("Qwen3-8B-Base", "Qwen/Qwen3-8B-Base"),
        ("Nemotron-3-Nano-30B-A3B", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
        ("unsloth/gpt-oss-20b-BF16", "unsloth/gpt-oss-20b-BF16"),
    ],
)
def test_a_catalog_name_gives_a_hub_id(typed: str, location: str) -> None:
    assert model_location(typed) == location


def test_inline_keys_are_checked_and_kept() -> None:
    assert resolve_model(TINY, folder=None) == TINY
    assert refusal(TINY | {"hidden_size": 0}, None).startswith("hidden_size: ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("typed", ["modèle", "./modèle/", "modèle/config.json"])
def test_a_folder_or_its_file_becomes_its_config(tmp_path: Path, typed: str, encoding: str) -> None:
    folder = save(tmp_path / "modèle", encoding=encoding)
    assert resolve_model(typed, folder=tmp_path) == TINY | {"_name_or_path": str(folder.resolve())}


def test_a_path_is_tried_beside_the_workload_then_where_we_run(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "model")
    assert load_model(resolve_model("model", folder=tmp_path / "specs")).layers == 2
    save(tmp_path / "specs" / "model", TINY | {"num_hidden_layers": 3})
    assert load_model(resolve_model("model", folder=tmp_path / "specs")).layers == 3


def test_a_tilde_is_the_home_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(tmp_path))
    save(tmp_path / "model")
    assert load_model(resolve_model("~/model", folder=Path())).layers == 2


def test_a_local_folder_wins_over_the_catalog(tmp_path: Path) -> None:
    save(tmp_path / "Qwen" / "Qwen3-8B")
    assert load_model(resolve_model("Qwen/Qwen3-8B", folder=tmp_path)).layers == 2


def test_a_linked_config_keeps_the_folder_of_its_weights(tmp_path: Path) -> None:
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "config.json").symlink_to(save(tmp_path / "blobs") / "config.json")
    assert load_model(resolve_model("snapshot/config.json", folder=tmp_path)).name == str(snapshot.resolve())


def test_trimming_drops_the_bulk_and_keeps_the_shape(tmp_path: Path) -> None:
    layers = {"num_hidden_layers": 40, "layer_types": ["sliding_attention", "full_attention"] * 20}
    config = {
        "architectures": ["TinyForSequenceClassification"],
        "id2label": {str(index): "label" for index in range(500)},
        "text_config": TINY | layers | {"sliding_window": 8, "limit": float("inf")},
        "vision_config": {"hidden_size": 32, "depth": 2, "image_mean": [0.5] * 100},
        "quantization_config": {"bits": 4},
    }
    resolved = resolve_model(str(save(tmp_path / "model", config)), folder=tmp_path)
    assert set(resolved) == {"architectures", "num_labels", "text_config", "vision_config", "_name_or_path"}
    assert resolved["vision_config"] == {"hidden_size": 32, "depth": 2}
    assert resolve_model(json.loads(json.dumps(resolved, allow_nan=False)), folder=None) == resolved
    assert replace(load_model(resolved), name="inline model") == load_model(config)
    assert load_model(resolved).scores == 500


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b"\x80\x81weights", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b" " * (4 * 2**20 + 1), "over 4 MiB"),
        (b"{}", "num_hidden_layers: is missing"),
    ],
    ids=["empty", "binary", "deep", "list", "large", "no keys"],
)
def test_a_bad_file_is_named(tmp_path: Path, data: bytes, words: str) -> None:
    (tmp_path / "model.json").write_bytes(data)
    message = refusal("model.json", tmp_path)
    assert "model.json: " in message
    assert words in message


def test_a_folder_without_a_config_is_refused(tmp_path: Path) -> None:
    assert "there is no file" in refusal(str(tmp_path), tmp_path)


@pytest.mark.parametrize("typed", ["./absent", "absent/config.json", "~nobody-here/x", "a\0b", "x" * 300])
def test_a_path_that_leads_nowhere_is_not_sent_to_the_hub(tmp_path: Path, typed: str) -> None:
    assert "a file or folder that exists" in refusal(typed, tmp_path)


def test_a_request_cannot_tell_whether_a_file_exists(tmp_path: Path) -> None:
    path = tmp_path / "model"
    before = refusal(str(path), None)
    save(path)
    assert refusal(str(path), None) == before
    assert "is not in the catalog" in refusal("someone/model", None)


def test_a_hub_id_costs_one_request_for_its_config(tmp_path: Path, serve_hub: ServeHub) -> None:
    paths = []

    def answer(request: httpx2.Request) -> httpx2.Response:
        paths.append(request.url.path)
        return httpx2.Response(200, json=TINY)

    serve_hub(answer)
    assert resolve_model("someone/tiny", folder=tmp_path) == TINY | {"_name_or_path": "someone/tiny"}
    assert len(paths) == 1
    assert paths[0].endswith("/someone/tiny/resolve/main/config.json")


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (401, "GatedRepo", "gated"),
        (404, "RepoNotFound", "no such model"),
        (404, "EntryNotFound", "no config.json"),
        (503, "", "HTTP 503"),
    ],
)
def test_a_hub_refusal_gives_its_reason_and_the_nearest_names(
    tmp_path: Path, serve_hub: ServeHub, status: int, code: str, words: str
) -> None:
    serve_hub(lambda _: httpx2.Response(status, headers={"X-Error-Code": code}))
    message = refusal("Qwen/Qwen3-8BB", tmp_path)
    assert words in message
    assert "use Qwen/Qwen3-8B," in message


def test_without_a_network_the_hub_cache_serves(
    tmp_path: Path, serve_hub: ServeHub, monkeypatch: pytest.MonkeyPatch
) -> None:
    serve_hub(no_network)
    assert "could not be reached" in refusal("someone/tiny", tmp_path)
    cached = str(save(tmp_path / "cache") / "config.json")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: cached)
    assert load_model(resolve_model("someone/tiny", folder=tmp_path)).name == "someone/tiny"
