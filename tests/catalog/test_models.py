import re

import pytest

from hetrl.catalog.models import all_models, find_model, nearest_models
from hetrl.spec.model_source import load_model


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("qwen3-8b", "Qwen/Qwen3-8B"),
        (" Qwen/Qwen3-8B-Base ", "Qwen/Qwen3-8B"),
        ("Qwen/Qwen3-30B-A3B-Thinking-2507", "Qwen/Qwen3-30B-A3B"),
        ("Qwen2.5-Math-7B-Instruct", "Qwen/Qwen2.5-Math-7B"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B"),
        ("llama3-70b", "meta-llama/Meta-Llama-3-70B"),
        ("Llama-2-7b-chat-hf", "meta-llama/Llama-2-7b-hf"),
        ("unsloth/Llama-3.2-1B", "meta-llama/Llama-3.2-1B"),
        ("Mistral-7B-Instruct-v0.1", "mistralai/Mistral-7B-v0.1"),
        ("Mistral-7B", "mistralai/Mistral-7B-v0.3"),
        ("google/gemma-3-4b-pt", "google/gemma-3-4b-it"),
        ("DeepSeek-LLM-7B", "deepseek-ai/deepseek-llm-7b-base"),
        ("deepseek-ai/DeepSeek-R1-0528", "deepseek-ai/DeepSeek-R1"),
        ("GPT-2", "openai-community/gpt2"),
        ("Nemotron-3-Super-120B-A12B", "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16"),
        ("nvidia/Nemotron-3-Nano-30B-A3B-Base-BF16", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
        ("THUDM/GLM-4.1V-9B-Thinking", "zai-org/GLM-4.1V-9B-Thinking"),
        ("XiaomiMiMo/MiMo-7B-RL", "XiaomiMiMo/MiMo-7B-Base"),
        ("DeepSeek-V3.2-Exp", "deepseek-ai/DeepSeek-V3.2"),
    ],
)
def test_a_usual_name_finds_its_model(typed: str, name: str) -> None:
    model = find_model(typed)
    assert model is not None
    assert model.name == name


@pytest.mark.parametrize(
    "typed",
    [
        "someone/Qwen3-8B",
        "./Qwen3-8B",
        "/Qwen3-8B",
        "Qwen/Qwen3-8B-AWQ",
        "Qwen/Qwen2.5-Omni-7B",
        "Qwen/Qwen2.5-Math-RM-72B",
        "Qwen/Qwen-32B",
        "Qwen/Qwen3.5-8B",
        "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B",
        "deepseek-ai/DeepSeek-V2",
        "google/gemma-2b",
        "Instruct",
        "",
    ],
)
def test_another_model_is_not_taken_for_one_of_ours(typed: str) -> None:
    assert find_model(typed) is None


def test_the_nearest_name_comes_first() -> None:
    assert nearest_models("Qwen/Qwen25-7B-Instruct")[0] == "Qwen/Qwen2.5-7B"


def test_every_model_has_a_source_and_answers_to_its_name() -> None:
    for model in all_models():
        assert find_model(model.name) is model
        assert model.source


@pytest.mark.parametrize(
    ("name", "context"),
    [
        ("Qwen/Qwen3-4B", 40_960),
        (" qwen3-4b-base ", 32_768),
        ("Qwen/Qwen3-4B-Thinking-2507", 262_144),
        ("Qwen/Qwen2.5-7B", 131_072),
        ("Qwen/Qwen2.5-7B-Instruct", 32_768),
        ("Qwen/Qwen2.5-7B-Instruct-1M", 1_010_000),
        ("Qwen/Qwen2.5-Math-7B", 4096),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", 131_072),
        ("deepseek-ai/DeepSeek-R1-0528", 163_840),
        ("Nemotron-3-Super-120B-A12B", 262_144),
        ("Nemotron-3-Super-120B-A12B-Base", 1_048_576),
        ("Qwen/Qwen3-8B-Instruct-2507", None),
        ("Qwen/Qwen2.5-3B-Instruct-1M", None),
    ],
)
def test_a_tuning_has_its_own_context_or_none(name: str, context: int | None) -> None:
    assert load_model(name).context == context


def test_every_context_is_of_a_name_that_finds_its_model() -> None:
    for model in all_models():
        for name, context in model.contexts.items():
            assert find_model(name) is model
            assert load_model(name).context == context >= 1024


def test_every_model_is_about_the_size_that_its_name_says() -> None:
    sizes = {model.name: re.search(r"-([\d.]+)([bm])\b", model.name.lower()) for model in all_models()}
    named = {name: float(size[1]) * {"b": 1e9, "m": 1e6}[size[2]] for name, size in sizes.items() if size}
    assert len(named) > 60
    for name, parameters in named.items():
        assert 0.95 < load_model(name).parameters / parameters < 1.31, name


# From the presets of keras-hub, and from AlexsJones/llmfit's list of checkpoints.
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen2.5-3B", 3_085_938_688),
        ("Qwen2.5-Math-1.5B", 1_543_714_304),
        ("Qwen3-1.7B", 1_720_574_976),
        ("Qwen3-4B", 4_022_468_096),
        ("Qwen3-8B", 8_190_735_360),
        ("Qwen3-14B", 14_768_307_200),
        ("Qwen3-235B-A22B", 235_093_634_560),
        ("Llama-2-7B", 6_738_415_616),
        ("Llama-3-8B", 8_030_261_248),
        ("Mistral-7B-v0.3", 7_248_023_552),
        ("Mistral-Small-24B", 23_572_403_200),
        ("Mixtral-8x7B", 46_702_792_704),
        ("gemma-2-9b", 9_241_705_984),
        ("gemma-2-27b", 27_227_128_320),
        ("gemma-3-270m", 268_098_176),
        ("gemma-3-1b", 999_885_952),
        ("gpt-oss-120b", 116_829_156_672),
        ("gpt2-xl", 1_557_611_200),
        ("gemma-3-4b", 4_300_079_472),
        ("gemma-3-27b", 27_432_406_640),
        ("Qwen3.5-0.8B", 852_985_920),
        ("Qwen3.5-2B", 2_213_241_664),
        ("Qwen3.5-4B", 4_539_265_536),
        ("Qwen3.5-9B", 9_409_813_744),
        ("Qwen3.6-27B", 27_356_728_560),
        ("Qwen3.6-35B-A3B", 35_107_181_936),
        ("Qwen1.5-MoE-A2.7B", 14_315_784_192),
        ("Qwen2-VL-72B", 73_405_560_320),
        ("Qwen2.5-VL-3B", 3_754_622_976),
        ("Qwen2.5-VL-7B", 8_292_166_656),
        ("Qwen2.5-VL-32B", 33_452_718_336),
        ("Qwen2.5-VL-72B", 73_410_777_344),
        ("Qwen3-VL-2B", 2_127_532_032),
        ("Qwen3-VL-235B-A22B", 235_670_022_896),
        ("GLM-4.1V-9B", 10_292_777_472),
        ("GLM-4.5V", 107_710_933_120),
    ],
)
def test_a_shape_gives_the_published_count(name: str, parameters: int) -> None:
    assert load_model(name).parameters == parameters


@pytest.mark.parametrize(
    ("name", "billions"),
    [("gemma-4-E2B", 5.1), ("gemma-4-E4B", 7.9), ("GLM-5", 744), ("INTELLECT-3", 106), ("Hy3", 295)],
)
def test_a_model_with_no_size_in_its_name_has_the_published_one(name: str, billions: float) -> None:
    assert load_model(name).parameters / 1e9 == pytest.approx(billions, rel=0.01)
