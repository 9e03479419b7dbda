"""What verl's replay buffers do, under our manager, once a reward has raised. Its queue is a dict."""

import json
import sys
from pathlib import Path
from unittest import mock

import transfer_queue
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync

from hetrl.errors import HetRLError
from hetrl.verl import reward_adapter, rollout_manager


def group(status):
    return {"is_prompt": True, "status": status, "global_steps": 1}


def ending(kind):
    try:
        kind("any", {}, 2, "wait", {}, refill_fn=lambda _: None).sample(1, "train", 1)
    except HetRLError as error:
        return str(error)
    return "sampled"


stored, queue = {}, {"restored": group("failure"), "good": group("finished"), "good_0_0": {}}
transfer_queue.kv_list = lambda: {"train": dict(queue)}
transfer_queue.kv_clear = lambda keys, **_: [queue.pop(key) for key in keys]
reward_adapter.ray = mock.Mock()
reward_adapter.internal_kv = mock.Mock(
    _internal_kv_put=lambda key, value, **_: stored.setdefault(key, value), _internal_kv_get=stored.get
)
rollout_manager.stop_at_failures()
endings = [ending(ReplayBufferAsync)]
queue["bad"] = group("failure")
endings.append(ending(ReplayBufferAsync))
try:
    getattr(reward_adapter, sys.argv[2])(solution_str="the text", extra_info={})
except HetRLError:
    endings += [ending(ReplayBuffer), ending(ReplayBufferAsync)]
Path(sys.argv[1]).write_text(json.dumps(endings))
