import json
from pathlib import Path

import pytest

from hetrl.catalog.gpus import all_gpus
from hetrl.catalog.models import all_models


def test_a_gpu_by_another_spelling(hetrl):
    facts = json.loads(hetrl("show gpu nvidia-l40s --json").out)
    assert (facts["name"], round(facts["memory_gib"]), round(facts["tflops"])) == ("L40S", 45, 362)
    assert facts["sources"]["tflops"][:20] in hetrl("show gpu l40s").out


def test_an_assumed_figure_says_so(hetrl):
    assert "Assumed: " in hetrl("show gpu RTX-5090").out


def test_an_ambiguous_gpu_gets_the_choices(hetrl):
    result = hetrl("show gpu A100 --json")
    assert (result.code, result.out) == (2, "")
    assert "A100-SXM-40GB" in result.err


def test_a_catalog_model(hetrl):
    facts = json.loads(hetrl("show model qwen3-8b --json").out)
    assert (facts["name"], facts["layers"]) == ("Qwen/Qwen3-8B", 36)
    assert facts["kv_bytes_per_token"] == 36 * 2 * 8 * 128 * 2
    assert f"{facts['parameters']:,}" in hetrl("show model qwen3-8b").out


def test_an_encoder_a_state_and_a_rough_count_are_shown_where_there_is_one(hetrl):
    facts = json.loads(hetrl("show model Qwen3.5-27B --json").out)
    assert (facts["encoder_parameters"], facts["state_bytes_per_sequence"]) == (460_730_096, 153_944_064)
    assert "State bytes" in hetrl("show model Qwen3.5-27B").out
    assert "State bytes" not in hetrl("show model Qwen3-8B").out
    assert "roughly or not at all: the audio encoder" in hetrl("show model gemma-4-E2B").out


@pytest.mark.parametrize(
    ("name", "context", "text"), [("Qwen3-4B-Base", 32_768, "32,768"), ("Qwen3-4B-chat", None, "unknown")]
)
def test_the_context_is_that_of_the_tuning(hetrl, name, context, text):
    assert json.loads(hetrl(f"show model {name} --json").out)["context"] == context
    assert f"Context in tokens {text}" in " ".join(hetrl(f"show model {name}").out.split())


def test_a_model_in_a_folder_whose_name_looks_like_markup(hetrl):
    keys = {"num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
    Path("[red]").mkdir()
    Path("[red]/config.json").write_text(json.dumps(keys | {"vocab_size": 100}))
    assert json.loads(hetrl("show model [red] --json").out)["layers"] == 3
    assert "[red]" in hetrl("show model [red]").out.replace("\n", "")


@pytest.mark.parametrize(("kind", "catalog"), [("gpu", all_gpus), ("model", all_models)])
def test_no_name_lists_the_catalog(hetrl, kind, catalog):
    names = [entry.name for entry in catalog()]
    assert [facts["name"] for facts in json.loads(hetrl(f"show {kind} --json").out)] == names
    assert [row.split()[0] for row in hetrl(f"show {kind}").out.splitlines()[1:]] == names
