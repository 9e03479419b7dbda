"""The inference engines of a launch, and the rules on what a `Server` does not hold."""

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import UNSET_CONTEXT, Pool, Server
from hetrl.backends.verl.legal import listed
from hetrl.backends.verl.text.launch_workload import ACTOR_PATH, REWARD_PATH, read_context
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.trainer_config import TrainerConfig
from hetrl.spec.wording import counted
from hetrl.spec.workload import Workload
from hetrl.verl import VERSION

_BATCHED_TOKENS = 8192
_QUANTISATIONS = ("", "ascend", "fp8", "torchao")


def read_rollout(settings: Settings, trainer_config: TrainerConfig, workload: Workload) -> Server:
    section, pool = keys.ROLLOUT, trainer_config.pools.get("rollout", trainer_config.pools["trainer"])
    server = _server(settings, section, 256, sleeps=trainer_config.trainer != "one_step_off")
    _check(settings, section, server, pool, "rollout" in trainer_config.pools)
    if trainer_config.trainer == "separate_async" and settings.flag(keys.HYBRID, True):
        _check_hybrid(settings, server.tensor, trainer_config.pools["trainer"])
    if settings.peek(f"{section}.mode") == "sync":
        settings.notes.refused.append(f"verl {VERSION} no longer takes {section}.mode=sync; remove it")
    if (kind := settings.text(keys.QUANTISATION)) not in _QUANTISATIONS and is_vllm(settings, section):
        settings.notes.refused.append(
            f"verl {VERSION} has no {section}.quantization={kind}; use fp8 or torchao"
        )
    context = _context(settings, section, read_context(settings, ACTOR_PATH, workload.actor))
    return server._replace(
        context=None if context == workload.longest_tokens else context,
        weight_bits=8 if kind == "torchao" else None,
    )


def read_reward(settings: Settings, trainer_config: TrainerConfig, workload: Workload) -> Server:
    section = f"{keys.REWARD}.rollout"
    pool = trainer_config.pools.get("reward", trainer_config.pools["trainer"])
    server = _server(settings, section, 1024, sleeps=True)
    _check(settings, section, server, pool, standalone=False)
    context = _context(settings, section, read_context(settings, REWARD_PATH, workload.reward))
    return server._replace(context=context)


def _context(settings: Settings, section: str, whole: int | None) -> int:
    """The context that the KV cache must hold. For vLLM it defaults to the model's `whole` context."""
    if not is_vllm(settings, section):
        return UNSET_CONTEXT
    own = settings.peek(f"{section}.engine_kwargs.vllm.max_model_len")
    return (
        own
        if isinstance(own, int)
        else settings.optional(f"{section}.max_model_len") or whole or UNSET_CONTEXT
    )


def _check_hybrid(settings: Settings, tensor: int, trainer: Pool) -> None:
    if trainer.gpus % tensor or (trainer.group_size % tensor and tensor % trainer.group_size):
        gpus = (
            f"the trainer's {counted(trainer.groups, 'node')} of {trainer.group_size}, which hold engines too"
        )
        problem = f"{keys.ROLLOUT}.{keys.TENSOR}={tensor} does not divide {gpus}"
        settings.notes.broken.append(f"{problem}; set {keys.HYBRID}=False")


def _server(settings: Settings, section: str, sequences: int, sleeps: bool) -> Server:
    if f"{section}.name" not in settings.given:
        problem = f"verl {VERSION} needs {section}.name, as earlier ones did not; add it, as vllm"
        settings.require(problem, settings.notes.refused)
    server = Server(
        tensor=settings.size(f"{section}.{keys.TENSOR}", 2),
        memory_share=settings.number(f"{section}.gpu_memory_utilization", 0.5, 0.01, 1),
        max_sequences=settings.whole(f"{section}.max_num_seqs", sequences),
        sleeps=settings.flag(f"{section}.free_cache_engine", sleeps)
        and settings.flag(f"{section}.enable_sleep_mode", True),
        data=settings.size(f"{section}.{keys.SERVER_DATA}"),
        expert=settings.size(f"{section}.{keys.SERVER_EXPERT}"),
    )
    batched = f"{section}.max_num_batched_tokens"
    if settings.whole(batched, _BATCHED_TOKENS) < server.max_sequences and is_vllm(settings, section):
        problem = f"is less than max_num_seqs={server.max_sequences}, and vLLM needs a token for each"
        settings.notes.broken.append(
            f"{batched}={settings.whole(batched, _BATCHED_TOKENS)} {problem}; raise it"
        )
    return server


def is_vllm(settings: Settings, section: str) -> bool:
    return settings.text(f"{section}.name", "vllm") == "vllm"


def _check(settings: Settings, section: str, server: Server, pool: Pool, standalone: bool) -> None:
    broken, engine = settings.notes.broken, server.engine_gpus
    if (stages := settings.size(f"{section}.{keys.PIPELINE}")) > 1:
        broken.append(f"{section}.{keys.PIPELINE}={stages}, but verl's engines have no pipelines; use 1")
    if server.expert not in (1, engine) and settings.peek(f"{section}.name") != "trtllm":
        broken.append(
            f"{section}.{keys.SERVER_EXPERT}={server.expert} is not {keys.TENSOR} x {keys.SERVER_DATA} = "
            f"{server.tensor} x {server.data}; use {listed(server.expert, sorted({1, engine}))}"
        )
    if standalone and engine < pool.gpus and (idle := pool.gpus % engine):
        settings.notes.warnings.append(
            f"Engines of {engine} GPUs leave {idle} of the rollout pool's {pool.gpus} idle."
        )
