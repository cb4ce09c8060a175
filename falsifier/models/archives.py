"""Opens torch's files without running what is pickled in them.

`torch.export.load` unpickles example inputs, tensor subclasses and custom objects with no restriction, evaluates shape
expressions and guards as Python, and loads compiled libraries. So torch is never given the user's file: it gets a new
archive of the checked records.
"""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from falsifier.errors import InputError

_GRAPH = "models/model.json"
_HEADERS = ("archive_format", "archive_version", "byteorder", ".data/version")
_TABLES = {"data/weights/": "model_weights_config.json", "data/constants/": "model_constants_config.json"}
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|torchvision|quantized_decomposed|higher_order)\.(?!save\b|from_file\b)\w+(\.\w+)?"
    r"|torch\._?sym_\w+|math\.\w+"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|lshift|rshift)"
)
# What sympy prints: its classes, which start with a capital, called on numbers, symbols and flags.
_EXPRESSION = re.compile(
    r"(?:(?:Symbol|Float)\('[\w.+-]+'|(?:[A-Z][A-Za-z]*|floor|ceiling|OpaqueUnaryFn_[a-z0-9]+)\(|[a-z]+=|True|False"
    r"|true|false|(?:int_)?oo|[a-z]{1,3}\d+|\d+(?:\.\d+)?|[-+*/(), ])*+"
)
_TRUSTED_FILE_HINT = "If you trust the file, load it in a Python file of your own and pass file.py:model."


def read_records(path: Path) -> dict[str, bytes]:
    """Return the records of a torch archive by their names below its top directory, or {} if `path` is no archive.

    Raises:
        InputError: `path` is a TorchScript archive.
    """
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    if "constants.pkl" in records:
        raise InputError(
            f"{path} is a TorchScript file, which torch no longer loads from version 2.16 on. "
            "Export the original model:\n"
            '  torch.export.save(torch.export.export(model.eval(), (example,)), "model.pt2")\n'
            "  yolo export model=WEIGHTS.pt format=onnx  (for Ultralytics)\n"
            "or convert the file in an environment with torch<2.16:\n"
            f'  torch.onnx.export(torch.jit.load({path.name!r}), (example,), "model.onnx", dynamo=False)'
        )
    return records


def sanitise_export_archive(path: Path, records: Mapping[str, bytes]) -> io.BytesIO:
    """Return a torch.export archive with only the graph and the plain tensors of `records`.

    Raises:
        InputError: The records hold compiled code, a pickle, or a call that is not a tensor operation.
    """

    def validate_node(entry: dict[str, Any]) -> dict[str, Any]:
        for key, pattern in (("target", _OPERATOR), ("expr_str", _EXPRESSION)):
            if isinstance(entry.get(key), str) and not pattern.fullmatch(entry[key]):
                raise InputError(
                    f"{path} calls {entry[key][:80]!r}, which is no tensor operation. {_TRUSTED_FILE_HINT}"
                )
        return entry

    if not {_GRAPH, *(directory + table for directory, table in _TABLES.items())} <= records.keys():
        raise InputError(
            f"{path} holds compiled code, or pickled weights as torch wrote them before 2.9. Save the exported program "
            f"again with torch.export.save. {_TRUSTED_FILE_HINT}"
        )
    graph = {**json.loads(records[_GRAPH], object_hook=validate_node), "guards_code": []}
    safe_records = {name: records[name] for name in _HEADERS if name in records}
    safe_records |= {_GRAPH: json.dumps(graph).encode(), "data/sample_inputs/model.pt": b""}
    for directory, table in _TABLES.items():
        safe_records[directory + table] = records[directory + table]
        for name, entry in json.loads(safe_records[directory + table])["config"].items():
            if entry["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                raise InputError(
                    f"{path} holds {name} as a pickled object, which could run any code. {_TRUSTED_FILE_HINT}"
                )
            safe_records[directory + entry["path_name"]] = records[directory + entry["path_name"]]
    return _pack_records(safe_records)


def read_state_dict(path: Path) -> Any:
    """Return the tensors of a .safetensors or `torch.save` file. Raises InputError for other pickled objects."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than tensors, and unpickling it could run any code. "
            "Save only the weights: torch.save(model.state_dict(), path)."
        ) from error


def _pack_records(records: Mapping[str, bytes]) -> io.BytesIO:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in records.items():
            archive.writestr(f"model/{name}", content)
    buffer.seek(0)
    return buffer
