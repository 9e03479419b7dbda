"""The inference engines of a launch, and the rules on what a `Server` does not hold."""

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import UNSET_CONTEXT, Pool, Server
from hetrl.backends.verl.legal import divisors, listed
from hetrl.backends.verl.text.launch_workload import ACTOR_PATH, REWARD_PATH, read_context
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.trainer_config import TrainerConfig
from hetrl.spec.model import Model
from hetrl.spec.wording import counted
from hetrl.spec.workload import Workload
from hetrl.verl import VERSION

_BATCHED_TOKENS = 8192
_QUANTISED_BITS = {"": None, "ascend": None, "fp8": 8, "torchao": 8}


def read_rollout(settings: Settings, trainer_config: TrainerConfig, workload: Workload) -> Server:
    section, pool = keys.ROLLOUT, trainer_config.pools.get("rollout", trainer_config.pools["trainer"])
    server = _server(settings, section, 256, sleeps=trainer_config.trainer != "one_step_off")
    _check(settings, section, server.tensor, pool, "rollout" in trainer_config.pools)
    if trainer_config.trainer == "separate_async" and settings.flag(keys.HYBRID, True):
        _check_hybrid(settings, server.tensor, trainer_config.pools["trainer"])
    if settings.peek(f"{section}.mode") == "sync":
        settings.notes.refused.append(f"verl {VERSION} no longer takes {section}.mode=sync; remove it")
    if (kind := settings.text(f"{section}.quantization")) not in _QUANTISED_BITS and is_vllm(
        settings, section
    ):
        settings.notes.refused.append(
            f"verl {VERSION} has no {section}.quantization={kind}; use fp8 or torchao"
        )
    context = _context(settings, section, read_context(settings, ACTOR_PATH, workload.actor))
    server = server._replace(
        context=None if context == workload.longest_tokens else context,
        weight_bits=_QUANTISED_BITS.get(kind),
    )
    return _with_experts_split(settings, section, server, workload.models["rollout"], pool)


def read_reward(settings: Settings, trainer_config: TrainerConfig, workload: Workload) -> Server:
    section = f"{keys.REWARD}.rollout"
    pool = trainer_config.pools.get("reward", trainer_config.pools["trainer"])
    server = _server(settings, section, 1024, sleeps=True)
    _check(settings, section, server.tensor, pool, standalone=False)
    context = _context(settings, section, read_context(settings, REWARD_PATH, workload.reward))
    server = server._replace(context=context)
    return _with_experts_split(settings, section, server, workload.models["reward"], pool)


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


def _with_experts_split(settings: Settings, section: str, server: Server, model: Model, pool: Pool) -> Server:
    """Model an expert-parallel engine as one larger TP replica, since its ranks share the experts."""
    data, expert = (settings.size(f"{section}.{kind}_parallel_size") for kind in ("data", "expert"))
    if not model.experts or expert != server.tensor * data or expert > pool.gpus:
        return server
    sizes = (server.tensor * ranks for ranks in divisors(data))
    size = max((size for size in sizes if _is_legal(size, model, pool)), default=server.tensor)
    if size == server.tensor:
        return server
    replicas = "one replica" if size == expert else f"{expert // size} replicas"
    settings.notes.assumptions.append(
        f"An engine with {section}.expert_parallel_size={expert} is taken as {replicas} of TP {size}."
    )
    return server._replace(tensor=size, max_sequences=server.max_sequences * size // server.tensor)


def _is_legal(size: int, model: Model, pool: Pool) -> bool:
    fills = pool.gpus % size == 0 and (size % pool.group_size == 0 or pool.group_size % size == 0)
    return fills and model.splits_over(size)


def _server(settings: Settings, section: str, sequences: int, sleeps: bool) -> Server:
    if f"{section}.name" not in settings.given:
        problem = f"verl {VERSION} needs {section}.name, as earlier ones did not; add it, as vllm"
        settings.require(problem, settings.notes.refused)
    server = Server(
        tensor=settings.size(f"{section}.{keys.TENSOR}", 2),
        memory_share=settings.share(f"{section}.gpu_memory_utilization", 0.5),
        max_sequences=settings.whole(f"{section}.max_num_seqs", sequences),
        sleeps=settings.flag(f"{section}.free_cache_engine", sleeps)
        and settings.flag(f"{section}.enable_sleep_mode", True),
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


def _check(settings: Settings, section: str, tensor: int, pool: Pool, standalone: bool) -> None:
    broken = settings.notes.broken
    data, expert = (settings.size(f"{section}.{kind}_parallel_size") for kind in ("data", "expert"))
    if (stages := settings.size(f"{section}.{keys.PIPELINE}")) > 1:
        broken.append(f"{section}.{keys.PIPELINE}={stages}, but verl's engines have no pipelines; use 1")
    if expert not in (1, tensor * data) and settings.peek(f"{section}.name") != "trtllm":
        broken.append(
            f"{section}.expert_parallel_size={expert} is not {keys.TENSOR} x data_parallel_size = {tensor} x "
            f"{data}; use {listed(expert, sorted({1, tensor * data}))}"
        )
    engine, idle = tensor * data, pool.gpus % (tensor * data)
    if data > 1 and pool.group_size % tensor:
        legal = listed(tensor, divisors(pool.group_size))
        broken.append(
            f"with data_parallel_size={data}, {section}.{keys.TENSOR}={tensor} must divide a node; "
            f"use {legal}"
        )
    elif data > 1 and (
        engine > pool.gpus or (idle and not standalone) or engine % min(engine, pool.group_size)
    ):
        broken.append(
            f"{section}.data_parallel_size={data} makes engines of {engine} GPUs, which do not fill "
            f"{counted(pool.groups, 'node')} of {pool.group_size}; "
            f"use {listed(data, _data_sizes(pool, tensor))}"
        )
    elif standalone and idle and engine < pool.gpus:
        settings.notes.warnings.append(
            f"Engines of {engine} GPUs leave {idle} of the rollout pool's {pool.gpus} idle."
        )


def _data_sizes(pool: Pool, tensor: int) -> list[int]:
    sizes = divisors(pool.gpus // tensor)
    return [size for size in sizes if size * tensor % min(size * tensor, pool.group_size) == 0]
