"""The inference engines of a launch, and the rules on what a `Server` does not hold."""

from hetrl.spec.wording import counted
from hetrl.verl import VERSION, keys
from hetrl.verl.launch import Pool, Server
from hetrl.verl.legal import divisors, listed
from hetrl.verl.text.schedule import Schedule
from hetrl.verl.text.settings import Settings


def read_rollout(settings: Settings, schedule: Schedule) -> Server:
    pools = schedule.pools
    server = _server(settings, keys.ROLLOUT, 256, sleeps=schedule.trainer != "one_step_off")
    _check(settings, keys.ROLLOUT, server.tensor, pools.get("rollout", pools["trainer"]), "rollout" in pools)
    return server


def read_reward(settings: Settings, schedule: Schedule) -> Server:
    section, pools = f"{keys.REWARD}.rollout", schedule.pools
    server = _server(settings, section, 1024, sleeps=True)
    _check(settings, section, server.tensor, pools.get("reward", pools["trainer"]), standalone=False)
    return server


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
            f"engines of {engine} GPUs leave {idle} of the rollout pool's {pool.gpus} idle"
        )


def _data_sizes(pool: Pool, tensor: int) -> list[int]:
    sizes = divisors(pool.gpus // tensor)
    return [size for size in sizes if size * tensor % min(size * tensor, pool.group_size) == 0]
