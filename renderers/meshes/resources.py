"""Reads a mesh file and the files that it references: material libraries, buffers and textures."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from falsifier.errors import InputError

MAX_BYTES = 200_000_000

_MAX_TEXTURE_SIDE = 2048
_TEXTURE_DIRECTORIES = (".", "textures", "../textures", "../materials/textures")  # the last is Gazebo's layout


def read_file(path: Path) -> bytes:
    """Return the content of a file.

    Raises:
        InputError: The file is missing, larger than `MAX_BYTES`, or a Git LFS pointer.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a mesh.")
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer: run `git lfs pull`.")
    return content


def find_file(reference: str, referrer: Path) -> Path | None:
    """Return the file that `reference` names in the file `referrer`, or None if there is none.

    Backslashes are separators and case is ignored, as on Windows. Exporters often write a path of the author's machine,
    so the file name alone is then looked up in `_TEXTURE_DIRECTORIES`.
    """
    matches = (_match_path(referrer.parent, parts) for parts in _list_candidates(reference))
    return next((match for match in matches if match), None)


def require_file(reference: str, referrer: Path) -> Path:
    """Return the result of `find_file`, or raise InputError if the file is missing."""
    if path := find_file(reference, referrer):
        return path
    raise InputError(
        f"{referrer} references the file {reference}, which is missing. Copy it to {referrer.parent}, "
        "or remove the reference."
    )


def decode_image(content: bytes, name: str) -> np.ndarray:
    """Return an image as (H, W, 4) uint8 RGBA. `name` identifies it in the InputError for an unreadable one."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(content))
        image.thumbnail((_MAX_TEXTURE_SIDE, _MAX_TEXTURE_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
        if image.mode == "I;16":  # `convert` clips 16-bit levels instead of scaling them
            return np.asarray(Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGBA"))
        return np.asarray(image.convert("RGBA"))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"Could not decode the texture {name} ({type(error).__name__}). Save it as PNG.") from error


def _list_candidates(reference: str) -> Iterator[Sequence[str]]:
    for spelling in dict.fromkeys((reference, unquote(reference))):
        # Gazebo resolves model://NAME/ against the parent of the model directory, which holds meshes/.
        path = Path(re.sub("^model://", "../../", spelling.strip('"').replace("\\", "/")))
        yield path.parts
        yield from (Path(directory, path.name).parts for directory in _TEXTURE_DIRECTORIES)


def _match_path(path: Path, parts: Sequence[str]) -> Path | None:
    for part in parts:
        if not path.is_dir():
            return None
        if not (path / part).exists():
            part = min((entry.name for entry in path.iterdir() if entry.name.lower() == part.lower()), default=part)
        path /= part
    return path if path.is_file() else None
