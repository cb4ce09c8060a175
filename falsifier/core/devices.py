"""The parsed value of `--device`. Only `Device.to_torch` imports torch."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from falsifier.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Device:
    """A device name: `auto`, `cuda`, `cuda:N`, `mps` or `cpu`. Any other name raises InputError.

    `auto` means that no device was requested. What is already on a device stays there, such as a user's torch module
    or the CPU renderer, and a model that has to be loaded goes to the device that `to_torch` returns.
    """

    name: str = "auto"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cuda(:\d+)?|mps|cpu", self.name):
            raise make_unknown_name_error("device", self.name, ["auto", "cuda", "mps", "cpu"])

    @property
    def is_auto(self) -> bool:
        return self.name == "auto"

    @property
    def is_cuda(self) -> bool:
        """Whether CUDA was requested by name."""
        return self.name.startswith("cuda")

    def to_torch(self) -> "torch.device":
        """Return the torch device; for `auto`, the first available of CUDA, MPS and the CPU.

        Raises:
            InputError: The requested device is not available.
        """
        import torch

        available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        device = torch.device(next(filter(available.get, available)) if self.is_auto else self.name)
        if not available[device.type] or (device.index and device.index >= torch.cuda.device_count()):
            raise InputError(f"torch finds no {self.name} device on this machine. Use --device auto or --device cpu.")
        return device
