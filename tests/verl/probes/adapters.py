"""Takes overrides through verl's own data set, agent loop and reward worker, with a made-up response."""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import hydra
import numpy as np
import torch
import verl
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl.experimental.agent_loop import agent_loop
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.trainer.ppo.utils import create_rl_dataset
from verl.utils import hf_tokenizer
from verl.utils.dataset.rl_dataset import collate_fn
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.rollout.replica import TokenOutput

RESPONSE = "12"


async def episode(config, tokenizer, dataset, item):
    async def generate(**_):
        return TokenOutput(token_ids=tokenizer.encode(RESPONSE))

    name = item.pop("agent_name", config.actor_rollout_ref.rollout.agent.default_agent_loop)
    loop = hydra.utils.instantiate(
        agent_loop._agent_loop_registry[name],
        trainer_config=agent_loop.DictConfigWrap(config),
        server_manager=None,
        tokenizer=tokenizer,
        processor=None,
        dataset_cls=type(dataset),
        data_config=agent_loop.DictConfigWrap(config.data),
    )
    loop.server_manager = SimpleNamespace(generate=generate)
    output = await loop.run({}, **item)
    mask = torch.ones(1, len(output.prompt_ids) + len(output.response_ids), dtype=torch.int64)
    batch = TensorDict({"responses": torch.tensor([output.response_ids]), "attention_mask": mask}, 1)
    data = verl.DataProto(batch, {key: np.array([value]) for key, value in item.items()})
    scored = await RewardLoopWorker(config).compute_score(data)
    return [tokenizer.decode(output.prompt_ids), scored["reward_score"]]


def outcome(overrides):
    config = hydra.compose("ppo_trainer", overrides)
    OmegaConf.resolve(config)
    tokenizer = hf_tokenizer(config.actor_rollout_ref.model.path)
    dataset = create_rl_dataset(config.data.train_files, config.data, tokenizer, None)
    items = [dataset[index] for index in range(len(dataset))]
    assert len(get_tensordict(collate_fn(items))) == len(items)
    return {
        "episodes": [asyncio.run(episode(config, tokenizer, dataset, item)) for item in items],
        "steps": config.trainer.total_training_steps,
        "epochs": config.trainer.total_epochs,
        "folder": config.trainer.default_local_dir,
    }


answers = {}
with hydra.initialize_config_dir(str(Path(verl.__file__).with_name("trainer") / "config"), version_base=None):
    for case, overrides in json.loads(Path(sys.argv[2]).read_text()).items():
        try:
            answers[case] = outcome(overrides)
        except Exception as error:
            answers[case] = {"error": f"{type(error).__name__}: {error}"}
Path(sys.argv[1]).write_text(json.dumps(answers))
