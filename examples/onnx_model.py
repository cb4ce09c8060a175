"""Stands in for your own project: a torch detector, its export to ONNX, and its training loop.

    python examples/onnx_model.py model/detector.onnx

It borrows the reference network, its loss and its original data, and gives it a YOLOv8 head.
"""

import sys
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader

from falsifier import Frames
from falsifier.perception.networks import boxes_from, cell_centres
from falsifier.perception.reference import load_weights
from falsifier.scenarios.driving.lessons import DETECTOR

STEPS = 200
CLASSES = {3: 0, 8: 1, 1: 2, 2: 3}  # from COCO's ids of car, truck, person and bicycle


class Model(torch.nn.Module):
    """Takes RGB from 0 to 1. Gives a column for each cell: a box's middle and size, and a score for each class."""

    def __init__(self) -> None:
        super().__init__()
        self.network = load_weights(None, "detector")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        cells = self.network(as_frames(images))
        low, high = boxes_from(cells, cell_centres(torch.arange(cells.shape[1]))).split(2, -1)
        scores = cells[..., :1].sigmoid() * cells[..., 5:].softmax(-1)
        return torch.cat([(low + high) / 2, high - low, scores], -1).transpose(1, 2)


def as_frames(images: torch.Tensor) -> torch.Tensor:
    return (images * 255).round().permute(0, 2, 3, 1)


def save(model: Model, path: Path) -> Path:
    """The ONNX file, and beside it the checkpoint from which training goes on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), path.with_suffix(".ckpt"))
    torch.onnx.export(model.eval(), (torch.rand(1, 3, 128, 256),), path, dynamo=False)
    return path


def train(old: str | Path, data: list[Path], out: Path) -> Path:
    """For `falsifier harden --train`. Each step also learns from the original data, so that it is not forgotten."""
    model, rng = Model().eval(), np.random.default_rng(0)
    model.load_state_dict(torch.load(Path(old).with_suffix(".ckpt")))
    failures = ConcatDataset([Frames(folder) for folder in data])
    loader = DataLoader(failures, 12, shuffle=True, collate_fn=Frames.collate, generator=torch.Generator())
    optimiser = torch.optim.Adam(model.parameters(), 3e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-4, total_steps=STEPS)
    for _, (images, targets) in zip(range(STEPS), chain.from_iterable(repeat(loader)), strict=False):
        boxes, ids = (pad_sequence([each[key] for each in targets], True) for key in ("whole_boxes", "labels"))
        new = as_frames(images), boxes, ids.clone().apply_(lambda number: CLASSES.get(number, 0)), (ids > 0).float()
        original = map(torch.as_tensor, DETECTOR.examples(12, rng))
        optimiser.zero_grad()
        for frames, *truth in (new, original):
            DETECTOR.loss(model.network(frames), *truth).backward()
        optimiser.step()
        schedule.step()
    return save(model, out / "detector.onnx")


if __name__ == "__main__":
    print(save(Model(), Path(sys.argv[1])))
