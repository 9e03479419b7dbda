"""What a trained model needs beside the weights from the trainers, to open with transformers or peft."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from hetrl.backends.torch.engine.checkpoint import make_durable
from hetrl.backends.torch.engine.training_job import DTYPE_NAMES
from hetrl.backends.torch.engine.weight_loader import INDEX, SINGLE, initial_weights
from hetrl.launcher.training_inputs import TrainingInputs
from hetrl.spec.output import format_json, write_whole

_BASE = "base"


def complete_model(inputs: TrainingInputs, precision: str, folder: Path, destination: Path) -> None:
    """`folder` will be moved to `destination`."""
    actor = inputs.setup.definitions["actor"]
    if not actor.lora_rank:
        _save_config(inputs, precision, folder)
        return
    _save_adapters(inputs, folder, actor.location or str(destination / _BASE))
    if not actor.location:  # its random weights are nowhere else
        read, dtype = (
            initial_weights(actor, inputs.setup.training.seed, False),
            getattr(torch, DTYPE_NAMES[precision]),
        )
        _save_config(inputs, precision, folder / _BASE)
        _save(
            {w.name: read(w, w.whole).to(dtype) for w in actor.weights if w.frozen}, folder / _BASE / SINGLE
        )


def _save_config(inputs: TrainingInputs, precision: str, folder: Path) -> None:
    config = inputs.setup.definitions["actor"].config
    type(config).from_dict(config.to_dict() | {"dtype": DTYPE_NAMES[precision]}).save_pretrained(folder)
    inputs.setup.tokenizer.save_pretrained(folder)
    inputs.generation.to_json_file(folder / "generation_config.json")


def _save_adapters(inputs: TrainingInputs, folder: Path, base: str) -> None:
    """peft reads one file, where the trainers have written one for each layer."""
    actor, files = inputs.setup.definitions["actor"], sorted(folder.glob("*.safetensors"))
    tensors = {f"base_model.model.{name}": own for file in files for name, own in load_file(file).items()}
    _save(tensors, folder / "adapter_model.safetensors")
    for file in (*files, folder / INDEX):
        file.unlink()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": actor.revision,
        "r": actor.lora_rank,
        "lora_alpha": actor.lora_rank,
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
    }
    write_whole(folder / "adapter_config.json", format_json(config) + "\n")
    inputs.setup.tokenizer.save_pretrained(folder)


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    make_durable(path)
