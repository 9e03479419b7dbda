"""Launches for the tests of verl's rules and overrides."""

from hetrl.backends.verl.launch import Batching, Launch, Pool, Role, Server
from hetrl.backends.verl.rules import broken_rules
from hetrl.spec.load import load_workload

ONE = Role(Batching(1), Batching(1))
AWKWARD = [
    "/data/my prompts.parquet",
    'it\'s "so", [really] {a:b}=c',
    "$(reboot) `id` $HOME",
    "${oc.env:HOME} \\${x} \\\\${y",
    "C:\\data\\'x\\",
    "données/数据 #1",
    "true",
    "1e3",
]


def launch(gpus=(1, 8), role=ONE, others=None, rollout=1, pools=None, reward_tensor=None, **changes):
    workload = {
        "algorithm": "ppo" if "critic" in (others or {}) else "grpo",
        "engine": "verl-fsdp",
        "actor": "Qwen/Qwen2.5-14B",
        "prompts_per_step": 256,
        "responses_per_prompt": 1,
        "prompt_tokens": 1024,
        "response_tokens": 3072,
    }
    workload |= {} if "reference" in (others or {}) else {"reference": "none"}
    workload |= {"reward": "Qwen/Qwen3-4B"} if reward_tensor else {}
    return Launch(
        load_workload(workload | changes),
        {"trainer": Pool(*gpus)} | (pools or {}),
        {"actor": role} | (others or {}),
        Server(rollout, 0.5, 256),
        reward_tensor and Server(reward_tensor, 0.3, 64, context=40960),
    )


def random_launch(random):
    """One that breaks no rule."""
    while broken_rules(found := _any_launch(random)):
        pass
    return found


def _any_launch(random):
    pick = random.choice
    megatron, model = pick([False, True]), pick(["Qwen/Qwen3-14B", "Qwen/Qwen3-30B-A3B"])
    sizes = {"sequence": pick([1, 2])}
    if megatron:
        sizes |= {"tensor": pick([1, 2]), "expert": pick([1, 2]), "expert_tensor": pick([None, 1])}
    layers = 40 if "14B" in model else 48
    splits = [(), ()] if not megatron or pick([0, 1]) else [(layers // 2,) * 2, (10, layers - 10)]
    names = ["actor", *random.sample(["reference", "critic"], pick([0, 1, 2]))]
    roles = {name: _any_role(pick, name, megatron)._replace(layers=pick(splits), **sizes) for name in names}
    if "reference" in roles:
        roles["reference"] = roles["reference"]._replace(fused_logits=roles["actor"].fused_logits)
    pools = {name: Pool(pick([1, 2]), 4) for name in random.sample(["rollout", "reward"], pick([0, 1, 2]))}
    found = launch(
        (pick([1, 2, 4]), pick([4, 8])),
        roles.pop("actor"),
        roles,
        pools=pools,
        reward_tensor=pick([1, 2]) if "reward" in pools else pick([None, 2]),
        actor=model,
        engine="verl-megatron" if megatron else "verl-fsdp",
        mode=pick(["sync", "async"]),
        responses_per_prompt=pick([1, 5]),
        updates_per_step=pick([1, 4]),
        precision=pick(["bf16", "fp16"]),
        old_logprobs=pick(["recompute", "rollout"]),
        **pick(
            [{}, {"training": {"data": pick(AWKWARD), "learning_rate": 3e-7, "reward_function": "a.b:c"}}]
        ),
    )
    return found._replace(
        rollout=Server(pick([1, 2, 8]), pick([0.35, 0.8]), pick([32, 9000]), pick([True, False]))
    )


def _any_role(pick, name, megatron):
    def flags(*fields):
        return {field: pick([False, True]) for field in fields}

    kind = pick([[Batching(1), Batching(2)], [Batching(tokens=4096), Batching(tokens=9000)]])
    role = Role(pick(kind), shard=None if megatron else pick([None, 4]), **flags("offloads_weights"))
    if name == "reference":
        return role._replace(weights_on_cpu=not megatron)
    own = ("distributed_optimizer", "optimizer_on_cpu") if megatron else ("weights_on_cpu",)
    fused = name == "actor" and pick([False, True])
    role = role._replace(logit_copies=1 if name == "actor" and not megatron else None)
    return role._replace(
        training=pick(kind), fused_logits=fused, **flags("recompute", "offloads_optimizer", *own)
    )
