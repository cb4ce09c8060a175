"""Batches of camera frames, as arrays or as tensors."""

import numpy as np
import torch

Pixels = np.ndarray | torch.Tensor
"""(B, height, width, 3) uint8 RGB. A tensor if the frames were rendered on a GPU."""


def pad_batch(frames: Pixels, size: int) -> Pixels:
    """Return `frames`, with the last frame repeated until the batch has `size` frames."""
    if len(frames) == size:
        return frames
    if isinstance(frames, np.ndarray):
        return np.concatenate([frames, frames[-1:].repeat(size - len(frames), 0)])
    return torch.cat([frames, frames[-1:].expand(size - len(frames), -1, -1, -1)])
