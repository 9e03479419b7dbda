"""Ends a verl run at its first failed rollout. It runs inside verl, as the `agent_loop_manager_class`.

verl would pad a failed group in sync mode, and in async mode replace it for ever.
"""

from typing import Any

import transfer_queue
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from hetrl.errors import RunError
from hetrl.verl.reward_adapter import reported_failure


class FailFastManager(AgentLoopManagerTQ):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        stop_at_failures()


def stop_at_failures() -> None:
    """Patch the replay buffer to raise on failures. A `custom_sampler` would turn the group filter off."""
    # An async checkpoint may hold a failure of the last start, which is replaced as usual.
    restored = (transfer_queue.kv_list() or {}).get("train", {})
    earlier = {key for key, tag in restored.items() if tag.get("status") == "failure"}
    poll = ReplayBuffer._sync_metadata_from_transfer_queue

    def checked_poll(buffer: Any) -> None:
        poll(buffer)
        if any(failed - earlier for failed in buffer.failure_keys.values()):
            raise reported_failure() or RunError(
                "a rollout or its reward failed, with the error logged above"
            )

    ReplayBuffer._sync_metadata_from_transfer_queue = checked_poll
