"""The calls on one replica's engine. They run in its own process, and only there is vLLM imported."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hetrl.spec.output import write_whole

Response = tuple[list[int], list[float]]
"""Its tokens, and their log-probabilities."""

_llm: Any = None


def start(config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """On the first node it returns once the engine is ready. On the others it serves that one for ever."""
    global _llm
    from vllm import LLM, EngineArgs
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    folder = _model_folder(config, arguments["nnodes"])
    if arguments["node_rank"]:
        settings = EngineArgs(folder, **arguments).create_engine_config(headless=True)
        MultiprocExecutor(settings, monitor_workers=False).start_worker_monitor(inline=True)
        raise RuntimeError("one of vLLM's workers has died")
    _llm = LLM(folder, **arguments)


def generate(
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    sampling: Mapping[str, Any],
    progress: Callable[[object], None],
) -> list[Response]:
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    engine, responses = _llm.llm_engine, {}
    if engine.is_sleeping():
        _llm.wake_up()
    fixed = {
        "logprobs": 0,
        "detokenize": False,
        "ignore_eos": True,
        "output_kind": RequestOutputKind.FINAL_ONLY,
    }
    for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        engine.add_request(str(index), tokens_input(prompt), SamplingParams(seed=seed, **sampling, **fixed))
    while engine.has_unfinished_requests():
        for request in engine.step():
            tokens, rows = list(request.outputs[0].token_ids), request.outputs[0].logprobs
            scores = [row[token].logprob for token, row in zip(tokens, rows, strict=True)]
            responses[int(request.request_id)] = tokens, scores
        progress(len(responses))
    return [responses[index] for index in range(len(prompts))]


def update_weights() -> None:
    """Each worker loads what its GPU's worker hands it. A sleeping engine's cache stays asleep."""
    if _llm.llm_engine.is_sleeping():
        _llm.wake_up(["weights"])
    _llm.start_weight_update()
    _llm.update_weights({"update_info": {}})
    _llm.finish_weight_update()
    if not _llm.reset_prefix_cache():  # which no update does, and which holds the old weights' keys
        raise RuntimeError("vLLM kept its prefix cache")


def sleep(keep_weights: bool) -> None:
    """Free the GPU. Weights that are kept wait on the host."""
    _llm.sleep(level=1 if keep_weights else 2)


def _model_folder(config: Mapping[str, Any], nodes: int) -> str:
    """vLLM keys what it has compiled on this path. That has a GPU's number in it, which `nodes` decides."""
    from vllm import envs

    text = json.dumps(config, sort_keys=True)
    folder = Path(envs.VLLM_CACHE_ROOT, "hetrl", f"{hashlib.sha256(text.encode()).hexdigest()[:16]}-{nodes}")
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "config.json", text)
    return str(folder)
