"""Builds and streams annotations in the COCO format."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from falsifier.loop.camera import Camera
from falsifier.loop.ground_truth import LabelledFrames
from falsifier.world.state import CATEGORIES, WorldState

CATEGORY_IDS = {"person": 1, "bicycle": 2, "car": 3, "motorcycle": 4, "bus": 6, "truck": 8}

Record = dict[str, Any]


def build_annotations(state: WorldState, rendered: LabelledFrames, camera: Camera) -> list[list[Record]]:
    """Return, for each frame, the annotations of its visible road users."""
    truth, labels, (eye, _) = rendered.labels, state.labels, camera.compute_pose(state.ego)
    assert truth.masks is not None
    distances = np.hypot(state.actors.x - eye[:, :1], state.actors.y - eye[:, 1:2])
    records: list[list[Record]] = [[] for _ in range(state.count)]
    for frame, actor in np.argwhere((labels >= 0) & (rendered.areas > 0)).tolist():
        box = truth.boxes[frame, actor].tolist()
        records[frame].append(
            {
                "category_id": CATEGORY_IDS[CATEGORIES[labels[frame, actor]]],
                "bbox": _to_xywh(box),
                "whole_bbox": _to_xywh(truth.whole_boxes[frame, actor].tolist()),
                "segmentation": _encode_rle(truth.masks[frame], actor + 1, int(box[0]), int(box[2])),
                "area": int(rendered.areas[frame, actor]),
                "iscrowd": 0,
                "visible": round(float(truth.visible[frame, actor]), 4),
                "contrast": round(float(rendered.contrast[frame, actor]), 2),
                "snr": round(float(rendered.snr[frame, actor]), 2),
                "distance": round(float(distances[frame, actor]), 3),
                "instance": actor + 1,
            }
        )
    return records


@contextmanager
def open_coco_writer(path: Path) -> Iterator[Callable[[Record, list[Record]], None]]:
    """Create a COCO file at `path`, and yield a function that appends one image record and its annotations."""
    categories = [{"id": number, "name": name} for name, number in CATEGORY_IDS.items()]
    head = json.dumps({"info": {"description": "Rendered by falsifier"}, "licenses": [], "categories": categories})
    image_count = annotation_count = 0
    with (
        path.open("x", encoding="ascii") as file,
        TemporaryFile("w+", encoding="ascii", dir=path.parent) as annotation_buffer,
    ):

        def add_image(image: Record, labels: list[Record]) -> None:
            nonlocal image_count, annotation_count
            file.write(f"{',' * (image_count > 0)}\n{json.dumps(image)}")
            image_count += 1
            for label in labels:
                annotation_count += 1
                annotation_buffer.write(
                    f"{',' * (annotation_count > 1)}\n"
                    f"{json.dumps({'id': annotation_count, 'image_id': image['id'], **label})}"
                )

        file.write(f'{head[:-1]}, "images": [')
        yield add_image
        file.write('\n], "annotations": [')
        annotation_buffer.seek(0)
        shutil.copyfileobj(annotation_buffer, file)
        file.write("\n]}\n")


def _to_xywh(box: list[float]) -> list[float]:
    left, top, right, bottom = box
    return [round(value, 3) for value in (left, top, right - left, bottom - top)]


def _encode_rle(masks: np.ndarray, instance: int, left: int, right: int) -> Record:
    """Return the column-major run-length encoding of `instance`, which lies in the columns `left:right`."""
    inside = (masks[:, left:right] == instance).ravel("F")
    edges = np.flatnonzero(np.diff(inside, prepend=False, append=False)) + left * len(masks)
    counts = np.diff(edges, prepend=0, append=masks.size).tolist()
    return {"size": list(masks.shape), "counts": counts if counts[-1] else counts[:-1]}
