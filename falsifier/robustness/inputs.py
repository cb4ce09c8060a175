"""Reads the inputs of `falsifier attack`: a folder of images, or an NPZ or NPY file."""

import os
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from falsifier.errors import InputError, make_unknown_name_error

MAX_FILE_BYTES = 8 << 30  # of an array file, unpacked
MAX_VALUES = 1 << 28  # in the inputs that are attacked

_IMAGES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".avif"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_LABEL = re.compile(r"(?<![a-z])(ys?|labels?|targets?)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Inputs:
    """A sample of what a folder or file holds."""

    x: np.ndarray  # as stored; a folder's images are (B, C, H, W) uint8 or uint16
    names: list[str]
    labels: np.ndarray | None  # whole numbers, or the names of classes
    classes: list[str]  # where the labels are names, all that occur, in the sample or not
    total: int
    skipped: int = 0  # the number of non-image files


def read_inputs(
    path: Path,
    count: int,
    seed: int = 0,
    *,
    size: tuple[int, int] | None = None,
    key: str | None = None,
    labels_key: str | None = None,
    labelled: bool = True,
) -> Inputs:
    """At most `count` inputs, chosen at random. `size` is the width and height that a folder's images get."""

    def sample_rows(total: int) -> np.ndarray:
        return np.sort(np.random.default_rng(seed).permutation(total)[:count])

    try:
        if path.is_dir():
            if key or labels_key:
                raise InputError(f"--key and --labels-key name the arrays of an NPZ file, and {path} is a folder.")
            files, skipped = _list_image_files(path)
            subdirs = _get_class_names(path, files) if labelled else None
            rows = sample_rows(len(files))
            x, names = _read_images([path / files[row] for row in rows], size), [files[row].as_posix() for row in rows]
            labels = None if subdirs is None else np.array(subdirs)[rows]
            return Inputs(x, names, labels, sorted(set(subdirs or ())), len(files), skipped)
        if size:
            raise InputError(f"--size scales the images of a folder, and {path} is not one.")
        arrays = _read_arrays(path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None
    key = _find_inputs_key(path, arrays, key)
    labels = _read_labels(path, arrays, key, labels_key) if labelled else None
    rows = sample_rows(len(arrays[key]))
    _check_value_count(len(rows) * arrays[key][0].size)
    classes = sorted(set(labels.tolist())) if labels is not None and labels.dtype.kind == "U" else []
    names = [f"{key}[{row}]" for row in rows]
    return Inputs(arrays[key][rows], names, None if labels is None else labels[rows], classes, len(arrays[key]))


def _check_value_count(values: int) -> None:
    if values > MAX_VALUES:
        raise InputError(
            f"The inputs hold {values:,} values, and the limit is {MAX_VALUES:,}. Lower --count or --size."
        )


def _list_image_files(directory: Path) -> tuple[list[Path], int]:
    def raise_error(error: OSError) -> None:
        raise error

    files, skipped = [], 0
    for parent, subdirs, names in os.walk(directory, onerror=raise_error, followlinks=True):
        root = Path(parent)
        ancestors = {path.resolve() for path in (root, *root.parents)}  # skipped to avoid symlink cycles
        subdirs[:] = [name for name in subdirs if not _is_hidden(name) and (root / name).resolve() not in ancestors]
        visible = [root.relative_to(directory) / name for name in names if not _is_hidden(name)]
        images = [name for name in visible if name.suffix.lower() in _IMAGES]
        files += images
        skipped += len(visible) - len(images)
    if not files:
        raise InputError(f"{directory} holds no images ({', '.join(sorted(_IMAGES))}). For an NPZ file, name the file.")
    return sorted(files), skipped


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _get_class_names(directory: Path, files: list[Path]) -> list[str] | None:
    unlabelled = [file for file in files if len(file.parts) == 1]
    if len(unlabelled) == len(files):
        return None
    if unlabelled:
        raise InputError(
            f"{directory} mixes class folders and unlabelled images, such as {unlabelled[0]}. Move those, or pass "
            "--no-labels to attack the model's own labels."
        )
    names = [file.parts[0] for file in files]
    if {name.lower() for name in names} <= _SPLITS:
        raise InputError(f"The folders in {directory} are splits, not classes. Pass one, e.g. {directory / names[0]}.")
    return names


def _read_images(paths: list[Path], size: tuple[int, int] | None) -> np.ndarray:
    images = [_read_image(paths[0], size)]
    _check_value_count(len(paths) * images[0].size)
    for path in paths[1:]:
        images.append(_read_image(path, size))
        if images[-1].shape[1:] != images[0].shape[1:]:
            first, last = ("{2}x{1}".format(*image.shape) for image in (images[0], images[-1]))
            raise InputError(f"{paths[0]} is {first} and {path} is {last}. Give the model's size with --size WxH.")
    if any(image.dtype == np.uint16 for image in images):
        images = [image if image.dtype == np.uint16 else image.astype(np.uint16) * 257 for image in images]
    return np.stack(np.broadcast_arrays(*images))


def _read_image(path: Path, size: tuple[int, int] | None) -> np.ndarray:
    """(C, H, W), upright."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from None
    if image.mode in ("I", "F"):
        raise InputError(f"{path} holds 32-bit numbers, whose range is not known. Save the inputs in an NPZ file.")
    if image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema()[0] != 255:
        raise InputError(f"{path} has transparent pixels. Save it on the background that the model expects.")
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.asarray(image, np.uint16))
    else:
        image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    image = image.resize(size, Image.Resampling.BILINEAR) if size else image
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if path.stat() and path.suffix.lower() not in (".npz", ".npy"):
        raise InputError(f"{path} is not a folder of images, or an NPZ or NPY file.")
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {"x": stored}
        with stored:
            if (size := sum(member.file_size for member in stored.zip.infolist())) > MAX_FILE_BYTES:
                raise InputError(f"{path} unpacks to {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}.")
            return {name: np.asarray(array) for name, array in stored.items()}
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is damaged, or holds pickled objects, which are never opened" if "pickle" in str(error) else error
        raise InputError(f"Cannot read {path} as arrays: {cause}.") from None


def _find_inputs_key(path: Path, arrays: dict[str, np.ndarray], key: str | None) -> str:
    if key is None:
        matches = [name for name, array in arrays.items() if array.ndim > 1 and not _LABEL.search(name)]
        if len(matches) != 1:
            listing = ", ".join(f"{name} {array.shape}" for name, array in arrays.items()) or "nothing"
            raise InputError(f"It is not clear which array of {path} is the inputs: {listing}. Name it with --key.")
        (key,) = matches
    if key not in arrays:
        raise make_unknown_name_error(f"array in {path}:", key, arrays)
    if (x := arrays[key]).ndim < 2 or not x.size or x.dtype.kind not in "biuf":
        raise InputError(f"{key} in {path} is {x.dtype} of shape {x.shape}, and not a batch of inputs, (B, ...).")
    return key


def _read_labels(path: Path, arrays: dict[str, np.ndarray], key: str, name: str | None) -> np.ndarray | None:
    count = len(arrays[key])
    if name is None:
        others = [other for other in arrays if other != key]
        matches = [other for other in others if _LABEL.search(other) or (key, other) == ("arr_0", "arr_1")]
        split = set(re.findall("[a-z]+", key.lower())) & _SPLITS
        matches = [other for other in matches if split <= set(re.findall("[a-z]+", other.lower()))] or matches
        matches = [other for other in matches if arrays[other].shape[:1] == (count,)] or matches
        fallbacks = [other for other in others if arrays[other].shape == (count,) and arrays[other].dtype.kind in "iu"]
        if not matches and not fallbacks:
            return None
        if len(matches) != 1:
            raise InputError(
                f"It is not clear which array of {path} is the labels: {', '.join(matches or fallbacks)}. Name it with "
                "--labels-key, or pass --no-labels."
            )
        (name,) = matches
    if name not in arrays:
        raise make_unknown_name_error(f"array in {path}:", name, arrays)
    labels = arrays[name]
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape == (count,) and labels.dtype.kind in "SU":
        return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    if labels.shape != (count,) or labels.dtype.kind not in "biuf" or (labels != np.nan_to_num(labels).round()).any():
        raise InputError(
            f"{name} in {path} is {labels.dtype} of shape {labels.shape}. Labels are a whole number, a name or a "
            f"one-hot row for each of the {count:,} inputs."
        )
    return labels.astype(np.int64)
