"""Training functions for `harden`: fine-tuning of a reference model, or a user's function."""

import copy
import inspect
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors.torch import save_model
from torch import nn

from falsifier.core.devices import Device
from falsifier.errors import FalsifierError, InputError, SystemUnderTestError
from falsifier.export.dataset import Frames
from falsifier.files import wrap_write_errors
from falsifier.hardening.fine_tuning import create_dataset_sampler, fine_tune_network
from falsifier.loop.system_config import Rig
from falsifier.models.source import ModelSource
from falsifier.perception.reference import save_weights
from falsifier.plugins import load_object
from falsifier.runs.evaluator import format_traceback

Trainer = Callable[[Any, list[Path], Path], Any]
"""`train(model, data, out)` trains on the datasets `data`, writes to the directory `out`, and returns the model."""


def create_reference_trainer(rig: Rig, task: str, steps: int, seed: int, progress: Callable[[int], None]) -> Trainer:
    """Return a `Trainer` that runs `steps` batches. Raises InputError if `rig` has no reference network."""
    if not ModelSource.from_value(rig.detector).is_reference_network:
        raise InputError(
            "Only the reference models have built-in training. For this model, name a function "
            "train(model, data, out) that returns the new model: --train file.py:name."
        )

    def train_model(model: Any, data: list[Path], out: Path) -> Path:
        step_counter = iter(range(1, steps + 1))
        start = None if ModelSource.from_value(model).kind == "reference" else Path(model).expanduser()
        exported_examples = create_dataset_sampler([Frames(directory) for directory in data])
        device = Device(rig.device).to_torch()
        network = fine_tune_network(
            task, start, exported_examples, steps, seed + len(data), device, lambda _: progress(next(step_counter))
        )
        path = out / f"{task}.safetensors"
        with wrap_write_errors(path):
            save_weights(network, task, path)
        return path

    return train_model


def wrap_user_trainer(source: str | Trainer) -> Trainer:
    """Wrap a user's training function, and validate its signature and result. It receives a copy of a torch module."""
    function = load_object(source) if isinstance(source, str) else source
    try:
        inspect.signature(function).bind(None, None, None)
    except TypeError:
        raise InputError(f"The training function must take (model, data, out), and {source} does not.") from None

    def train_model(model: Any, data: list[Path], out: Path) -> Any:
        try:
            new = function(copy.deepcopy(model) if isinstance(model, nn.Module) else model, list(data), out)
        except FalsifierError:
            raise
        except Exception as error:
            raise SystemUnderTestError(f"The training function failed:\n{format_traceback(error)}") from error
        if new is None or _is_same_model(new, model):
            raise InputError(
                f"The training function must write a new model in {out} and return its path, or return a torch "
                f"module. It returned {'nothing' if new is None else 'the old model'}."
            )
        if isinstance(new, nn.Module) and not any(out.iterdir()):
            save_model(new, str(out / "state.safetensors"))
        return new

    return train_model


def _is_same_model(new: Any, old: Any) -> bool:
    if isinstance(new, str | PathLike) and isinstance(old, str | PathLike):
        return Path(new).expanduser().resolve() == Path(old).expanduser().resolve()
    return new is old
