"""The inference engines of a launch, and the rules on what a `Server` does not hold."""

from hetrl.spec.model import Model
from hetrl.spec.plan_checks import legal_tensor_parallel
from hetrl.spec.wording import counted
from hetrl.verl import VERSION, keys
from hetrl.verl.launch import Pool, Server
from hetrl.verl.legal import divisors, listed
from hetrl.verl.text.schedule import Schedule
from hetrl.verl.text.settings import Settings


def read_rollout(settings: Settings, schedule: Schedule, model: Model) -> Server:
    pool = schedule.pools.get("rollout", schedule.pools["trainer"])
    server = _server(settings, keys.ROLLOUT, 256, sleeps=schedule.trainer != "one_step_off")
    _check(settings, keys.ROLLOUT, server.tensor, pool, "rollout" in schedule.pools)
    return _with_experts_split(settings, keys.ROLLOUT, server, model, pool)


def read_reward(settings: Settings, schedule: Schedule, model: Model) -> Server:
    section, pool = f"{keys.REWARD}.rollout", schedule.pools.get("reward", schedule.pools["trainer"])
    server = _server(settings, section, 1024, sleeps=True)
    _check(settings, section, server.tensor, pool, standalone=False)
    return _with_experts_split(settings, section, server, model, pool)


def _with_experts_split(settings: Settings, section: str, server: Server, model: Model, pool: Pool) -> Server:
    """The data-parallel ranks of such an engine share one copy of the experts, as a replica's GPUs do."""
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
    return fills and legal_tensor_parallel(model, size)


def _server(settings: Settings, section: str, sequences: int, sleeps: bool) -> Server:
    if f"{section}.name" not in settings.given:
        settings.notes.warnings.append(
            f"verl {VERSION} needs {section}.name, as earlier ones did not; add it, as vllm"
        )
    return Server(
        tensor=settings.size(f"{section}.{keys.TENSOR}", 2),
        memory_share=settings.share(f"{section}.gpu_memory_utilization", 0.5),
        max_sequences=settings.whole(f"{section}.max_num_seqs", sequences),
        sleeps=settings.flag(f"{section}.free_cache_engine", sleeps),
    )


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
