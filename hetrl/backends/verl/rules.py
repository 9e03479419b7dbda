"""The rules of verl and its engines that a launch can break, each with the nearest legal values."""

from collections.abc import Iterator

from hetrl.backends.verl import keys
from hetrl.backends.verl.batch_rules import broken_batch_rules
from hetrl.backends.verl.launch import Launch, ModelRole, Pool, Role, Server
from hetrl.backends.verl.legal import divisors, listed, multiples
from hetrl.spec.model import Model
from hetrl.spec.wording import counted, either

_MEGATRON_SIZES = (keys.TENSOR, keys.PIPELINE, keys.CONTEXT, keys.EXPERT, keys.EXPERT_TENSOR)


def broken_rules(launch: Launch, mini_batch: int | None = None, streams: bool = True) -> list[str]:
    """`mini_batch`, in prompts, is for a launch whose own does not divide its batch.

    With a rollout pool, verl `streams`: it scores one mini-batch at a time. One-step-off does not.
    """
    batches = broken_batch_rules(launch, mini_batch, streams and "rollout" in launch.pools)
    return [*_modes(launch), *_roles(launch), *_servers(launch), *batches]


def _modes(launch: Launch) -> Iterator[str]:
    apart, filters = "rollout" in launch.pools, (launch.workload.oversampling or 1) > 1
    if apart and launch.workload.mode == "sync":
        yield f"rollout has its own GPUs only in verl's asynchronous modes; set {keys.MODE}=separate_async"
    if (apart or filters) and launch.reward and "reward" not in launch.pools:
        where = "rollout has its own GPUs" if apart else "groups are filtered by their rewards"
        yield (
            f"where {where}, a reward model needs its own {'too' if apart else 'GPUs'}; set "
            f"{keys.REWARD}.enable_resource_pool=True, with its nnodes and n_gpus_per_node"
        )


def _roles(launch: Launch) -> Iterator[str]:
    gpus, models, actor = launch.pools["trainer"].gpus, launch.workload.models, launch.roles["actor"]
    for name, role in launch.roles.items():
        model = models["critic_train" if name == "critic" else "actor_train"]
        if (
            name == "reference"
            and launch.megatron
            and (role.layers, _sizes(role)) == (actor.layers, _sizes(actor))
        ):
            continue  # it follows the actor, and is mended with it
        if launch.megatron:
            yield from _same_sizes(name, role, actor)
            yield from _megatron(keys.ROLES[name].megatron, role, model, gpus)
            yield from _experts(keys.ROLES[name].megatron, role, model, gpus)
        else:
            yield from _fsdp(name, role, model, gpus, actor)


def _fsdp(name: ModelRole, role: Role, model: Model, gpus: int, actor: Role) -> Iterator[str]:
    names = keys.ROLES[name]
    if role.tensor * role.pipeline * role.expert > 1:
        yield f"FSDP has no tensor, pipeline or expert parallelism for the {name}; use model_engine=megatron"
    follows = name == "reference" and role.sequence == actor.sequence
    if not follows and role.sequence > 1 and role.padded:
        yield f"Ulysses needs {names.model}.{keys.PACKED}=True"
    if not follows and (fault := _heads(model, role.sequence) or _gpus(gpus, role.sequence)):
        legal = _splits(model)
        here = [size for size in legal if gpus % size == 0]
        limit = "" if here == legal else f", and {counted(gpus, 'GPU')} allow {listed(role.sequence, here)}"
        yield f"{names.ulysses}={role.sequence} {fault}; the model allows {either(legal)}{limit}"
    if role.shard and role.shard < gpus and (fault := _gpus(gpus, role.shard)):
        yield f"{names.fsdp}.fsdp_size={role.shard} {fault}; use {listed(role.shard, divisors(gpus))}"


def _sizes(role: Role) -> tuple[int, ...]:
    return role.tensor, role.pipeline, role.sequence, role.expert, role.expert_tensor or role.tensor


def _same_sizes(name: ModelRole, role: Role, actor: Role) -> Iterator[str]:
    for key, size, actors in zip(_MEGATRON_SIZES, _sizes(role), _sizes(actor), strict=True):
        if size != actors and (key != keys.EXPERT_TENSOR or role.expert_tensor or actor.expert_tensor):
            yield (
                f"{keys.ROLES[name].megatron}.{key}={size} is not the actor's {actors}, and the models of "
                f"one process share Megatron's process groups; use {actors}"
            )


def _megatron(section: str, role: Role, model: Model, gpus: int) -> Iterator[str]:
    if fault := _heads(model, role.tensor):
        legal = (size for size in _splits(model) if gpus % size == 0)
        yield f"{section}.{keys.TENSOR}={role.tensor} {fault}; use {listed(role.tensor, legal)}"
    elif fault := _gpus(gpus, role.replica_gpus):
        yield (
            f"{section}.{keys.TENSOR} x {keys.PIPELINE} x {keys.CONTEXT} = {role.tensor} x {role.pipeline} x "
            f"{role.sequence} {fault}; make it {listed(role.replica_gpus, divisors(gpus))}, or use "
            f"{either(multiples(gpus, role.replica_gpus))} GPUs"
        )
    if role.layers and sum(role.layers) != model.layers:
        yield (
            f"{section}.{keys.TRANSFORMER}.{keys.LAYOUT} has {counted(sum(role.layers), 'layer')}; "
            f"give it the {model.layers} of {model.name}"
        )


def _experts(section: str, role: Role, model: Model, gpus: int) -> Iterator[str]:
    setting, tensor = f"{section}.{keys.EXPERT}={role.expert}", role.expert_tensor or role.tensor
    if role.expert > 1 and not model.experts:
        yield f"{setting}, but {model.name} has no experts; use 1"
    elif model.experts % role.expert:
        legal = listed(role.expert, divisors(model.experts))
        yield f"{setting} does not divide the {model.experts} experts of {model.name}; use {legal}"
    elif gpus % role.replica_gpus == 0 and (fault := _gpus(gpus, role.expert * tensor * role.pipeline)):
        legal = listed(role.expert * tensor, divisors(gpus // role.pipeline))
        yield (
            f"{section}.{keys.EXPERT} x {keys.EXPERT_TENSOR} x {keys.PIPELINE} = {role.expert} x {tensor} x "
            f"{role.pipeline} {fault}; make the product of the first two {legal}"
        )


def _servers(launch: Launch) -> Iterator[str]:
    pools, models = launch.pools, launch.workload.models
    pool = pools.get("rollout", pools["trainer"])
    yield from _server(keys.ROLLOUT, launch.rollout, models["rollout"], pool, "rollout" in pools)
    if launch.reward:
        pool = pools.get("reward", pools["trainer"])
        yield from _server(f"{keys.REWARD}.rollout", launch.reward, models["reward"], pool, standalone=False)


def _server(section: str, server: Server, model: Model, pool: Pool, standalone: bool) -> Iterator[str]:
    if fault := _heads(model, server.tensor) or _replica(pool, server.tensor, standalone):
        legal = (size for size in _splits(model) if not _replica(pool, size, standalone))
        yield f"{section}.{keys.TENSOR}={server.tensor} {fault}; use {listed(server.tensor, legal)}"
    if server.data > 1:
        yield from _engine(section, server, pool, standalone)


def _engine(section: str, server: Server, pool: Pool, standalone: bool) -> Iterator[str]:
    """Of several replicas."""
    tensor, data, gpus = server.tensor, server.data, server.engine_gpus
    if pool.group_size % tensor:
        legal = listed(tensor, divisors(pool.group_size))
        problem = f"with {keys.SERVER_DATA}={data}, {section}.{keys.TENSOR}={tensor} must divide a node"
        yield f"{problem}; use {legal}"
    elif _replica(pool, gpus, standalone):
        sizes = (
            size for size in divisors(pool.gpus // tensor) if not _replica(pool, size * tensor, standalone)
        )
        yield (
            f"{section}.{keys.SERVER_DATA}={data} makes engines of {gpus} GPUs, which do not fill "
            f"{counted(pool.groups, 'node')} of {pool.group_size}; use {listed(data, sizes)}"
        )


def _replica(pool: Pool, size: int, standalone: bool) -> str | None:
    """A standalone replica reserves its own GPUs. Any other is a run of consecutive ranks of the pool."""
    if standalone and size > pool.gpus:
        return f"is more than the {counted(pool.gpus, 'GPU')} of its pool"
    if not standalone and pool.gpus % size:
        return f"does not divide the {counted(pool.gpus, 'GPU')} of its pool"
    if size % pool.group_size and (size > pool.group_size or (pool.group_size % size and not standalone)):
        return f"is neither a divisor nor a multiple of its pool's n_gpus_per_node={pool.group_size}"
    return None


def _heads(model: Model, size: int) -> str | None:
    if model.splits_over(size):
        return None
    if model.heads % size:
        return f"does not divide the {model.heads} attention heads of {model.name}"
    if model.kv_heads % size == 0 or size % model.kv_heads == 0:
        return f"cannot split the {model.unsplit_heads(size)} of {model.name}"
    return f"is neither a divisor nor a multiple of the {model.kv_heads} key-value heads of {model.name}"


def _splits(model: Model) -> list[int]:
    return [size for size in divisors(model.heads) if model.splits_over(size)]


def _gpus(gpus: int, size: int) -> str | None:
    return f"does not divide the {counted(gpus, 'training GPU')}" if gpus % size else None
