"""verl's config, Ray job and trainer's pool, with made-up steps in place of training, which needs GPUs."""

import json
import signal
from pathlib import Path

import hydra
import ray
import verl
from omegaconf import OmegaConf
from verl.single_controller.ray import RayResourcePool

PHASES = {"gen": 30, "old_log_prob": 4, "ref": 3, "update_actor": 12, "update_weights": 1, "step": 52}


@hydra.main(str(Path(verl.__file__).with_name("trainer") / "config"), "ppo_trainer", version_base=None)
def main(config):
    trainer = config.trainer
    Path("received.json").write_text(json.dumps(OmegaConf.to_container(trainer, resolve=True)))
    ray.init(runtime_env={"env_vars": dict(config.ray_kwargs.ray_init.runtime_env.env_vars)})
    pool = RayResourcePool([trainer.n_gpus_per_node] * trainer.nnodes, True, "global_pool", 3)
    pool.get_placement_groups()
    for step in range(1, trainer.total_training_steps + 1):
        times = " - ".join(f"timing_s/{name}:{seconds:.1f}" for name, seconds in PHASES.items())
        print(f"\x1b[36m(TaskRunnerV1 pid=1)\x1b[0m step:{step} - {times}")
    if trainer.experiment_name == "endless":
        signal.pause()


main()
