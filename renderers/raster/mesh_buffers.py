"""Every mesh of a set of models, in flat arrays that a kernel can index."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from falsifier.jit import jit_inline
from falsifier.renderers.meshes import DETAILS, POSES, Mesh, get_mesh
from falsifier.renderers.raster.records import LANES, MESH, MODEL, VERTICES
from falsifier.world.state import BodyAsset


class MeshBuffers(NamedTuple):
    models: Any  # MODEL
    meshes: Any  # MESH
    blocks: Any  # VERTICES
    triangles: Any  # (F, 3) int32, each counted from its own mesh's first vertex


Models = tuple[BodyAsset | None, ...]
"""Those of a state, with None for each that is not in use: the gaits of people take longer than all the rest."""


@lru_cache(maxsize=32)
def build_mesh_buffers(models: Models) -> MeshBuffers:
    records = np.zeros(len(models), MODEL)
    meshes: list[Mesh] = []
    for index, model in enumerate(models):
        if model is None:
            continue
        poses = POSES if model.stride else 1
        variants = [get_mesh(model, detail, pose) for pose in range(poses) for detail in range(DETAILS)]
        radius = max(np.linalg.norm(mesh.vertices - (0, 0, model.size[2] / 2), axis=1).max() for mesh in variants)
        on_wheels = model.category in ("car", "truck", "bus")
        records[index] = (radius, model.stride, len(meshes), poses, model.shades, on_wheels, model.size)
        meshes += variants
    blocks = [_pack_vertex_blocks(mesh) for mesh in meshes]
    table = np.zeros(len(meshes), MESH)
    table["blocks"], table["triangles"] = [len(block) for block in blocks], [len(mesh.triangles) for mesh in meshes]
    table["first_block"] = np.cumsum(table["blocks"]) - table["blocks"]
    table["first_triangle"] = np.cumsum(table["triangles"]) - table["triangles"]
    triangles = np.concatenate([mesh.triangles for mesh in meshes]).astype(np.int32)
    return MeshBuffers(records, table, np.concatenate(blocks).view(VERTICES)[:, 0], triangles)


def _pack_vertex_blocks(mesh: Mesh) -> np.ndarray:
    """One row for each LANES vertices, field by field; the last vertex is repeated to fill its row."""
    columns = np.hstack([mesh.vertices, mesh.normals, mesh.materials]).astype(np.float32)
    count = -(-len(columns) // LANES)
    padded = columns[np.minimum(np.arange(count * LANES), len(columns) - 1)]
    return padded.reshape(count, LANES, -1).transpose(0, 2, 1).reshape(count, -1)


@jit_inline
def get_block_slice(mesh: Any) -> slice:
    return slice(mesh.first_block, mesh.first_block + mesh.blocks)


@jit_inline
def get_triangle_slice(mesh: Any) -> slice:
    return slice(mesh.first_triangle, mesh.first_triangle + mesh.triangles)
