"""The workload's data, as verl reads a data set. It runs inside verl, which loads it as `data.custom_cls`."""

import copy
import logging
import math
import random
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.utils.dataset.rl_dataset import RLHFDataset

from hetrl.errors import InputError
from hetrl.inputs.paths import find_path
from hetrl.inputs.prompts import as_messages, common_columns, no_prompts, prompt_tokens
from hetrl.inputs.reward_function import missing_reward
from hetrl.inputs.rows import read_rows
from hetrl.spec.wording import within
from hetrl.verl import reward_adapter

_TEXT_LOOP, _CHAT_LOOP = "hetrl_plain_text", "single_turn_agent"

_logger = logging.getLogger(__name__)


@register(_TEXT_LOOP)
class PlainTextLoop(SingleTurnAgentLoop):  # type: ignore[misc]
    """An agent loop for plain-text prompts. verl's own puts every prompt through the chat template."""

    async def ct_build_initial_tokens(self, messages: list[dict[str, Any]], **_: Any) -> list[int]:
        tokens: list[int] = self._cap_text_prompt_length(
            prompt_tokens(messages[0], "content", self.tokenizer)
        )
        return tokens


class PromptDataset(RLHFDataset):  # type: ignore[misc]
    """Files in verl's own form are read by verl, and the rest as the torch engine reads them."""

    def __len__(self) -> int:
        """verl cannot take data that is less than a batch, so that is repeated."""
        rows = len(self.dataframe)
        return rows * math.ceil(self.config.train_batch_size / rows)  # type: ignore[no-any-return]

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index >= len(self):
            raise IndexError(index)
        index = int(index) % len(self.dataframe)
        media = (self.image_key, self.video_key, self.audio_key) if self._in_verls_form else ()
        row = {key: value for key, value in self.dataframe[index].items() if key not in media}
        item: dict[str, Any] = super().__getitem__(index) if self._in_verls_form else self._item(row, index)
        return item | {"extra_info": item["extra_info"] | reward_adapter.packed_row(row, self.prompt_key)}

    def _item(self, row: Mapping[str, Any], index: int) -> dict[str, Any]:
        """Build verl's item for a row. Other columns are left out, since verl gives many names a meaning."""
        prompt = row[self.prompt_key]
        truth = _table(row, "reward_model").get("ground_truth", row.get("ground_truth"))
        item = {
            "raw_prompt": copy.deepcopy(as_messages(prompt)),
            "data_source": str(row.get("data_source", "data")),
            "reward_model": {"ground_truth": truth},
            "extra_info": _table(row, "extra_info"),
            "index": index,
            "dummy_tensor": torch.zeros(1, dtype=torch.uint8),  # verl needs one tensor in a batch
        }
        loop = _TEXT_LOOP if isinstance(prompt, str) else _CHAT_LOOP
        return item | ({"agent_name": loop} if self._has_text else {})

    def _read_files_and_tokenize(self) -> None:
        folders = [reward_adapter.launch_folder()]
        self.data_files: list[str] = [str(find_path(name, folders)) for name in self.data_files]
        self._in_verls_form = all(map(self._is_verls, self.data_files))
        if self._in_verls_form:
            super()._read_files_and_tokenize()
            if not len(self.dataframe):
                raise no_prompts(", ".join(self.data_files), self.max_prompt_length, too_long=1)
            columns = self.dataframe.column_names
        else:
            self.dataframe: Any = self._usable_rows()
            self._has_text = any(isinstance(row[self.prompt_key], str) for row in self.dataframe)
            columns = common_columns(self.dataframe)
        # verl hands a data set only its own section of the config.
        if "trainer" in (root := self.config._get_root()):
            _check_reward(root.reward, columns)
            _set_steps(root.trainer, len(self.dataframe), self.config.train_batch_size)

    def _is_verls(self, name: str) -> bool:
        with suppress(InputError):
            _, row = next(read_rows(Path(name)), ("", {}))
            is_chat = isinstance(row.get(self.prompt_key), list)
            has_columns = "data_source" in row and "ground_truth" in _table(row, "reward_model")
            return is_chat and has_columns and name.endswith((".parquet", ".json", ".jsonl"))
        return name.endswith(".json")  # verl also reads one JSON list

    def _usable_rows(self) -> list[dict[str, Any]]:
        rows, too_long = [], 0
        for name in self.data_files:
            for place, row in read_rows(Path(name)):
                with within(place, source=name):
                    tokens = prompt_tokens(
                        row, self.prompt_key, self.tokenizer, **self.apply_chat_template_kwargs
                    )
                if self.filter_overlong_prompts and len(tokens) > self.max_prompt_length:
                    too_long += 1
                else:
                    rows.append(row)
        if not rows:
            raise no_prompts(", ".join(self.data_files), self.max_prompt_length, too_long)
        if too_long:
            _logger.warning(
                "Prompts over %d tokens are left out: %d of them.", self.max_prompt_length, too_long
            )
        if not 0 < self.max_samples < len(rows):
            return rows
        return (
            random.Random(self.seed).sample(rows, self.max_samples)
            if self.shuffle
            else rows[: self.max_samples]
        )


def _table(row: Mapping[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := row.get(key), dict) else {}


def _check_reward(reward: Any, columns: list[str]) -> None:
    """Check the reward before any model loads. verl has its own scorers for some `data_source` values."""
    function = reward.custom_reward_function
    if function.path == f"pkg://{reward_adapter.__name__}":
        reward_adapter.check_columns(function.name, columns)
    elif not (function.path or reward.reward_model.enable or "data_source" in columns):
        raise missing_reward()


def _set_steps(trainer: Any, rows: int, batch: int) -> None:
    """verl rounds each epoch down to whole steps, and would stop, unsaved, where its epochs ran out.

    It reads these after it has made its data sets, of which the training set is the first.
    """
    if trainer.total_training_steps is None:
        trainer.total_training_steps = math.ceil(trainer.total_epochs * rows / batch)
    trainer.total_epochs = trainer.total_training_steps
