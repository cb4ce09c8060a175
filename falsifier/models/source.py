"""The parsed value of `--detector`, or of the MODEL of `falsifier attack`. This module does not import torch."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from falsifier.errors import InputError


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from.

    Attributes:
        kind: "weights" is a .safetensors file of a reference network. "name" is any other model file, `file.py:name`
            or `module:name`. "object" is a Python object. The others are the words and prefixes of `--detector`.
        value: The object, or the source as a string. None for the default model.
    """

    kind: Literal["reference", "truth", "hf", "torchvision", "weights", "name", "object"]
    value: Any

    @staticmethod
    def from_value(value: Any) -> "ModelSource":
        """Parse a value of `Rig.detector` without reading any file. A `ModelSource` is returned unchanged.

        >>> [ModelSource.from_value(value).kind for value in (None, "hf:a/b", Path("a.safetensors"), "a.py:b", len)]
        ['reference', 'hf', 'weights', 'name', 'object']
        """
        match value:
            case None | str("reference" | "truth"):
                return ModelSource("truth" if value == "truth" else "reference", value)
            case str() | PathLike():
                if (text := fspath(value)).startswith(("hf:", "torchvision:")):
                    return ModelSource("hf" if text.startswith("hf:") else "torchvision", text)
                return ModelSource("weights" if text.endswith(".safetensors") else "name", text)
        return value if isinstance(value, ModelSource) else ModelSource("object", value)

    @property
    def is_reference_network(self) -> bool:
        """Whether it is a reference network, with the shipped weights or those from `train` or `harden`."""
        return self.kind in ("reference", "weights")

    def find_file(self, valid_forms: Sequence[str]) -> Path | None:
        """Return the model file that `value` names, or None if it is `file.py:name` or `module:name`.

        Raises:
            InputError: It is neither. The message lists `valid_forms`.
        """
        text, path = self.value, Path(self.value).expanduser()
        if path.suffix == ".py" and ":" not in text:
            raise InputError(f"Specify which function or module in {text} is the model: {text}:NAME.")
        if path.is_file() or ":" in text:
            return path if path.is_file() else None
        keywords = [form for form in valid_forms if form.isalpha()]
        hint = "".join(f" Did you mean {keyword!r}?" for keyword in get_close_matches(text.lower(), keywords, 1))
        raise InputError(f"There is no file {text}.{hint} A model is {', '.join(valid_forms)}.")


def instantiate_model(model: Any) -> Any:
    """Return `model()` if `model` is a factory (a class, or a function with no parameters), and otherwise `model`."""
    is_factory = inspect.isclass(model) or (inspect.isfunction(model) and not inspect.signature(model).parameters)
    return model() if is_factory else model
