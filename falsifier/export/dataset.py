"""A torch dataset of exported frames."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from falsifier.errors import InputError
from falsifier.export.coco import Record

_ANNOTATION_FIELDS = ("visible", "contrast", "snr", "distance", "area")


class Frames(Dataset[tuple[Any, Any]]):
    """A torch dataset of one split that `export` or `render` wrote, in either format.

    An item is an image, float32 of shape (3, H, W) in [0, 1], and its target. For a regression model the target is a
    tensor of shape (K,). For a detector it is a dictionary in torchvision's format, for N objects: `boxes` (N, 4) as
    left, top, right and bottom in pixels, `labels` (COCO ids), `masks` (N, H, W), `area`, `iscrowd` and `image_id`.
    It also has `whole_boxes` (N, 4), `visible`, `contrast`, `snr` and `distance` in metres; a missing scalar is NaN.

    Args:
        folder: The output directory of the export.
        split: "train" or "val", or "annotations" for the output of `render`.
        transforms: Maps an image and its target to a new pair.

    Raises:
        InputError: `SPLIT.json` cannot be read, or is not a COCO file.
    """

    def __init__(
        self, folder: str | Path, split: str = "train", transforms: Callable[[Any, Any], Any] | None = None
    ) -> None:
        self.folder, self.transforms = Path(folder).expanduser(), transforms
        path = self.folder / f"{split}.json"
        try:
            stored = json.loads(path.read_bytes())
            self.images: list[Record] = stored["images"]  # each with its `scene`, `seed`, `time` and `counterexample`
            self.annotations: dict[int, list[Record]] = {image["id"]: [] for image in self.images}
            for annotation in stored["annotations"]:
                self.annotations[annotation["image_id"]].append(annotation)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. `falsifier export` writes it.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a COCO file: {type(error).__name__}: {error}.") from None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image = torch.from_numpy(self.read_pixels(index)).permute(2, 0, 1) / 255
        target = self._build_target(self.images[index])
        return self.transforms(image, target) if self.transforms else (image, target)

    def read_pixels(self, index: int) -> np.ndarray:
        """Return image `index` as uint8 of shape (H, W, 3), the format of a frame in the closed loop."""
        with Image.open(self.folder / "images" / self.images[index]["file_name"]) as image:
            return np.array(image)

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
        """Batch `items` for a DataLoader: images (B, 3, H, W), and targets (B, K) or a list of B dictionaries."""
        images, targets = zip(*items, strict=True)
        return torch.stack(images), torch.stack(targets) if isinstance(targets[0], Tensor) else list(targets)

    def _build_target(self, image: Record) -> Any:
        if "targets" in image:
            return torch.tensor(image["targets"])
        annotations, (height, width) = self.annotations[image["id"]], (image["height"], image["width"])
        masks = np.zeros((len(annotations), width * height), np.uint8)
        for mask, annotation in zip(masks, annotations, strict=True):
            counts = annotation["segmentation"]["counts"]
            mask[:] = np.repeat(np.arange(len(counts), dtype=np.uint8) % 2, counts)
        return {
            "image_id": image["id"],
            "boxes": torch.from_numpy(extract_corners(annotations, "bbox")),
            "whole_boxes": torch.from_numpy(extract_corners(annotations, "whole_bbox")),
            "labels": torch.tensor([annotation["category_id"] for annotation in annotations], dtype=torch.int64),
            "masks": torch.from_numpy(masks.reshape(-1, width, height).transpose(0, 2, 1).copy()),
            "iscrowd": torch.zeros(len(annotations), dtype=torch.int64),
            **{
                name: torch.tensor([annotation.get(name, np.nan) for annotation in annotations]).float()
                for name in _ANNOTATION_FIELDS
            },
        }


def extract_corners(annotations: Sequence[Record], key: str) -> np.ndarray:
    """Return the boxes under `key` as left, top, right and bottom, shape (N, 4)."""
    boxes = np.array([annotation[key] for annotation in annotations], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes
