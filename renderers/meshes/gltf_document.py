"""The container of glTF 2.0: its JSON, buffers, accessors and images."""

import base64
import json
import struct
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.renderers.meshes.resources import MAX_BYTES, decode_image, read_file, require_file

_COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
# By prefix. Lights and the material extensions leave the geometry and the base colour readable.
_SUPPORTED_EXTENSIONS = (
    "KHR_mesh_quantization",
    "KHR_texture_transform",
    "KHR_node_visibility",
    "EXT_texture_webp",
    "KHR_materials_",
    "KHR_lights_",
)


def _parse_number(text: str) -> int | float:
    """glTF allows an integer, such as an index, to be written as 1.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


class GltfDocument:
    """A `.gltf` or `.glb` file. `root` is its JSON, and the `read_` methods decode each item once.

    Raises:
        InputError: The file is truncated, is not glTF 2, or requires an unsupported extension.
    """

    def __init__(self, path: Path) -> None:
        self.path, content = path, read_file(path)
        self._binary_chunk: bytes | None = None
        if content.startswith(b"glTF"):
            _, version, total_length, json_length, _ = struct.unpack_from("<5I", content)
            self._check_version(version)
            if len(content) < total_length:
                raise InputError(f"{path} is truncated: it has {len(content):,} of {total_length:,} bytes.")
            content, self._binary_chunk = content[20 : 20 + json_length], content[28 + json_length :]
        try:
            self.root: dict[str, Any] = json.loads(content, parse_float=_parse_number)
        except ValueError as error:
            raise InputError(f"{path} is neither GLB nor valid JSON: {error}.") from error
        self._check_version(self.root["asset"]["version"])
        required = self.root.get("extensionsRequired", [])
        self.reject_extensions([name for name in required if not name.startswith(_SUPPORTED_EXTENSIONS)])
        self.read_accessor, self.read_image = cache(self._read_accessor), cache(self._read_image)
        self._read_buffer = cache(self._load_buffer)

    def reject_extensions(self, names: list[str]) -> None:
        """Raise an InputError that names the extensions, if there are any."""
        if names:
            raise InputError(
                f"{self.path} needs the glTF extension {', '.join(names)}, which is not supported. "
                "Export the model without it."
            )

    def _check_version(self, version: object) -> None:
        if str(version).partition(".")[0] != "2":
            raise InputError(f"{self.path} is glTF {version}, and only glTF 2 is supported.")

    def _read_uri(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition(",")[2])
        return read_file(require_file(uri, self.path))

    def _load_buffer(self, index: int) -> bytes:
        buffer = self.root["buffers"][index]
        if "uri" in buffer:
            return self._read_uri(buffer["uri"])
        self.reject_extensions(list(buffer.get("extensions", {})))
        if index or self._binary_chunk is None:
            raise InputError(f"Buffer {index} of {self.path} has no data.")
        return self._binary_chunk

    def _read_view(self, index: int) -> memoryview:
        view = self.root["bufferViews"][index]
        start = view.get("byteOffset", 0)
        content = memoryview(self._read_buffer(view["buffer"]))[start : start + view["byteLength"]]
        if len(content) != view["byteLength"]:
            raise InputError(
                f"Buffer {view['buffer']} of {self.path} is truncated: bufferView {index} is past its end."
            )
        return content

    def _read_array(self, source: dict[str, Any], component_type: int, shape: tuple[int, int]) -> np.ndarray:
        dtype, view_index = np.dtype(_COMPONENT_TYPES[component_type]), source["bufferView"]
        stride = self.root["bufferViews"][view_index].get("byteStride") or dtype.itemsize * shape[1]
        offset = source.get("byteOffset", 0)
        return np.ndarray(shape, dtype, self._read_view(view_index), offset, (stride, dtype.itemsize))

    def _read_accessor(self, index: int) -> np.ndarray:
        """Return (count, components) float64, with sparse values substituted and normalised integers scaled."""
        accessor = self.root["accessors"][index]
        component_type, shape = accessor["componentType"], (accessor["count"], _COMPONENT_COUNTS[accessor["type"]])
        if shape[0] * shape[1] > MAX_BYTES:
            raise InputError(f"Accessor {index} of {self.path} is over the limit of {MAX_BYTES // 10**6} MB.")
        values = np.zeros(shape)
        if "bufferView" in accessor:
            values[:] = self._read_array(accessor, component_type, shape)
        if sparse := accessor.get("sparse"):
            rows = self._read_array(sparse["indices"], sparse["indices"]["componentType"], (sparse["count"], 1))
            values[rows[:, 0]] = self._read_array(sparse["values"], component_type, (sparse["count"], shape[1]))
        if accessor.get("normalized"):
            values = np.maximum(values / np.iinfo(_COMPONENT_TYPES[component_type]).max, -1)
        return values

    def _read_image(self, index: int) -> np.ndarray:
        """Return (H, W, 4) uint8 RGBA."""
        image = self.root["images"][index]
        content = self._read_uri(image["uri"]) if "uri" in image else bytes(self._read_view(image["bufferView"]))
        return decode_image(content, f"{index} of {self.path}")
