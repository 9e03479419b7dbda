"""The calls on one replica's engine. They run in its own process, and only there is vLLM imported."""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hetrl.spec.output import write_whole

Request = tuple[int, list[int], int, int]
"""Its number, its tokens, its seed, and the most that may follow."""
Response = tuple[int, list[int], list[float]]
"""Its request's number, its tokens, and their log-probabilities."""

_MOMENT_SECONDS = 0.1

_llm: Any = None
_updates = 0
_ended: list[Response] = []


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


def advance(requests: Sequence[Request], sampling: Mapping[str, Any]) -> list[Response]:
    """Add requests and decode for a moment. Returns the turns that have ended."""
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    engine = _llm.llm_engine
    if engine.is_sleeping():
        _llm.wake_up()
    fixed = {
        "logprobs": 0,
        "detokenize": False,
        "ignore_eos": True,
        "output_kind": RequestOutputKind.FINAL_ONLY,
    }
    for number, tokens, seed, most in requests:
        # No update clears the prefix cache, and requests that run hold part of it. So each has its own salt.
        prompt = tokens_input(tokens, cache_salt=str(_updates))
        engine.add_request(
            str(number), prompt, SamplingParams(seed=seed, max_tokens=most, **sampling, **fixed)
        )
    deadline = time.monotonic() + _MOMENT_SECONDS
    while engine.has_unfinished_requests() and time.monotonic() < deadline:
        _step()
    ended, _ended[:] = _ended[:], []
    return ended


def update_weights() -> None:
    """Each worker loads what its GPU's worker hands it. Requests go on with the keys and values they have."""
    global _updates
    if _llm.llm_engine.is_sleeping():
        _llm.wake_up(["weights"])  # its cache stays asleep
    else:
        _pause()
    _llm.start_weight_update()
    _llm.update_weights({"update_info": {}})
    _llm.finish_weight_update()
    _updates += 1


def sleep(keep_weights: bool) -> None:
    """Free the GPU. Weights that are kept wait on the host, and requests compute their caches again."""
    if not _llm.llm_engine.is_sleeping():
        _pause()
    _llm.sleep(level=1 if keep_weights else 2, mode="keep")


def _pause() -> None:
    """Schedule nothing more, and take in the batches in flight: one for each stage, and one ahead."""
    engine = _llm.llm_engine
    if engine.has_unfinished_requests():
        _llm.sleep(level=0, mode="keep")
        for _ in range(engine.vllm_config.parallel_config.pipeline_parallel_size + 1):
            _step()


def _step() -> None:
    for request in _llm.llm_engine.step():
        tokens, rows = list(request.outputs[0].token_ids), request.outputs[0].logprobs
        scores = [row[token].logprob for token, row in zip(tokens, rows, strict=True)]
        _ended.append((int(request.request_id), tokens, scores))


def _model_folder(config: Mapping[str, Any], nodes: int) -> str:
    """vLLM keys what it has compiled on this path. That has a GPU's number in it, which `nodes` decides."""
    from vllm import envs

    text = json.dumps(config, sort_keys=True)
    folder = Path(envs.VLLM_CACHE_ROOT, "hetrl", f"{hashlib.sha256(text.encode()).hexdigest()[:16]}-{nodes}")
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "config.json", text)
    return str(folder)
