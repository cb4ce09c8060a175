"""Runs the reference models as perception, and saves and loads their weights."""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from falsifier.errors import InputError
from falsifier.loop.detections import Detections
from falsifier.perception.box_fusion import fuse_boxes
from falsifier.perception.frames import Pixels, pad_batch
from falsifier.perception.networks import (
    HEIGHT,
    WIDTH,
    DetectorNetwork,
    RegressorNetwork,
    boxes_from,
    cell_centres,
    optimise_for_inference,
)

WEIGHTS = Path(__file__).parent / "weights"
FORMAT = 1

THRESHOLD = 0.5
_CPU_CHUNK = 12  # frames whose activations stay in the cache
_GPU_CHUNK = 256  # frames that take about as long to run as their kernels take to launch
_GPU_BATCH = 1024  # episodes per batch that amortise the fixed cost of a step


def save_weights(network: nn.Module, task: str, path: Path) -> None:
    """Write `network` to `path`, tagged with `task`, such as "lane". Raises FileExistsError if `path` exists."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in network.state_dict().items()}
    with path.open("xb") as file:
        file.write(save(tensors, {"falsifier_format": str(FORMAT), "task": task}))


def load_weights(path: Path | None, task: str) -> nn.Module:
    """Load a reference network in its trainable form, on the CPU.

    Args:
        path: A .safetensors file from `falsifier train` or `falsifier harden`, or None for the shipped weights.
        task: "detector", "lane" or "robot".

    Returns:
        A module in training mode that takes (B, 128, 256, 3) uint8 RGB frames. The detector returns
        (B, cells, 5 + CLASSES); the other networks return (B, outputs).

    Raises:
        InputError: `path` cannot be read, has another format, or holds the model of another task.
    """
    path = path or WEIGHTS / f"{task}.safetensors"
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"Could not read the weights {path}: {error}") from error
    if "falsifier_format" not in metadata:
        raise InputError(
            f"{path} was not written by `falsifier train`, and weights alone do not say what the network is. "
            "Build the model in a function and pass file.py:function, or export it with torch.export or ONNX."
        )
    if metadata["falsifier_format"] != str(FORMAT):
        raise InputError(f"{path} has format {metadata['falsifier_format']}, and this release reads {FORMAT}. Upgrade.")
    if metadata.get("task") != task:
        raise InputError(f"{path} holds a {metadata.get('task')} model, and this scenario needs a {task} model.")
    try:
        with torch.random.fork_rng([]):  # initialising a network changes torch's global random state
            network = DetectorNetwork() if task == "detector" else RegressorNetwork(len(tensors["out"]))
        network.load_state_dict(tensors)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"{path} does not hold the tensors of a {task} model: {error}") from error
    return network


class Regressor:
    """Runs a reference network on frames of any size, which are first scaled to the network's."""

    takes_tensors, preferred_batch_size = True, _GPU_BATCH

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._network = optimise_for_inference(network, device)
        self._device = device

    def __call__(self, frames: Pixels) -> np.ndarray:
        return self.compute_outputs(frames).cpu().numpy()

    @torch.inference_mode()
    def compute_outputs(self, frames: Pixels) -> Tensor:
        batch = torch.as_tensor(frames, device=self._device)
        if self._device.type == "cuda":
            return self._run_fixed_chunks(batch)
        # For a single frame torch selects other convolution kernels, which round differently. Every chunk has at
        # least two frames, so that an episode replayed alone gives the same trace as in its batch.
        if len(batch) == 1:
            return self.compute_outputs(pad_batch(batch, 2))[:1]
        chunks = -(-len(batch) // _CPU_CHUNK) if self._device.type == "cpu" else 1
        return torch.cat([self._network(resize_frames(chunk)) for chunk in batch.tensor_split(chunks)])

    def _run_fixed_chunks(self, batch: Tensor) -> Tensor:
        """Run chunks of one fixed size, since cuDNN selects its algorithms by the shape of the input."""
        outputs = [self._network(pad_batch(resize_frames(chunk), _GPU_CHUNK)) for chunk in batch.split(_GPU_CHUNK)]
        return torch.cat(outputs)[: len(batch)]


def resize_frames(frames: Tensor) -> Tensor:
    """Return (B, height, width, 3) uint8 `frames` resized to the reference networks' input size."""
    if frames.shape[1:3] == (HEIGHT, WIDTH):
        return frames
    scaled = functional.interpolate(
        frames.permute(0, 3, 1, 2).float(), (HEIGHT, WIDTH), mode="bilinear", antialias=True
    )
    return scaled.permute(0, 2, 3, 1).round().to(torch.uint8)


class Detector:
    """The reference detector. It finds cars, trucks, people and cyclists."""

    takes_tensors, preferred_batch_size = True, _GPU_BATCH

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._model = Regressor(network, device)

    @torch.inference_mode()
    def __call__(self, frames: Pixels) -> Detections:
        outputs = self._model.compute_outputs(frames)
        positive_cells = (outputs[..., 0] > math.log(THRESHOLD / (1 - THRESHOLD))).nonzero()
        # Doubles, because torch rounds exp differently in the last few elements of a float32 array.
        positive_outputs, (frame, cell) = (
            outputs[positive_cells.unbind(1)].cpu().double(),
            positive_cells.cpu().unbind(1),
        )
        parts = (
            frame,
            boxes_from(positive_outputs, cell_centres(cell)),
            positive_outputs[:, 0].sigmoid(),
            positive_outputs[:, 5:].argmax(1),
        )
        height, width = frames.shape[1:3]
        detections = fuse_boxes(len(frames), *(part.numpy() for part in parts))
        detections.boxes[:] = np.clip(detections.boxes * ([width / WIDTH, height / HEIGHT] * 2), 0, [width, height] * 2)
        return detections


def load_reference(task: str, device: torch.device, path: Path | None = None) -> Detector | Regressor:
    """Return the shipped model for `task`, or the one that `falsifier train` wrote to `path`, on `device`."""
    network = load_weights(path, task)
    return Detector(network, device) if task == "detector" else Regressor(network, device)
