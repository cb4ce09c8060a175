"""Converts meshes to PyBullet shapes once, and creates new bodies from those shapes for each frame.

TinyRenderer processes every body, visible or not, so keeping unused bodies costs more than creating new ones. New
bodies are also drawn in creation order, which makes a frame independent of earlier frames.
"""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from falsifier.renderers.bullet_client import Client
from falsifier.renderers.meshes import Mesh, get_mesh
from falsifier.renderers.meshes.shapes import Material, make_polygon
from falsifier.world.state import BodyAsset

UNIT = 20.0
"""Metres to one of PyBullet's lengths. Its shadow test has a fixed tolerance, of which a street needs a large one."""

GROUND, FOOTPRINT, SURFACE = 1, 2, 3
PART = np.dtype([("kind", "i4"), ("owner", "i4"), ("gloss", "f4"), ("night_glow", "f4"), ("brake_glow", "f4")])
"""What a link shows: one of the three kinds, or 0 for nothing. `owner` is the index of its body in the frame."""

_MAX_BODY_COUNT, _MAX_SHAPE_COUNT = 50_000, 1_000  # made between two resets
_MAX_TRIANGLES = 40_000  # in one shape, which PyBullet limits to 2**17 vertices
_GROUND_RADIUS = 1500.0
_UPRIGHT = (0.0, 0.0, 0.0, 1.0)
_WHITE = Material(1, 1, 1)


class VisualShapeKey(NamedTuple):
    """The parameters that cannot change after a PyBullet visual shape is created."""

    model: BodyAsset
    detail: int
    pose: int
    stretch: tuple[float, ...]
    footprint: bool  # it darkens the ground beneath it


class BodyInstance(NamedTuple):
    shape_key: VisualShapeKey
    owner: int
    x: float
    y: float
    heading: float
    colours: list[list[float]]  # paint, trim and skin


class _LinkShapes(NamedTuple):
    """What a body is put together from. Each list has an entry a link."""

    shapes: list[int]
    parts: np.ndarray
    tints: list[int]  # as in Material; the links past its end are plain white
    texture: int


class BulletScene:
    """A PyBullet world that holds one frame at a time. `parts[1 + body, 1 + link]` says what each link shows."""

    def __init__(self) -> None:
        self.client = Client()
        self._rows: dict[str, list[list[float]]] = {}
        self._reset_world()

    def set_bodies(self, instances: Sequence[BodyInstance]) -> None:
        """Replace all bodies but the ground with `instances`."""
        if self._created_count > _MAX_BODY_COUNT or len(self._link_cache) > _MAX_SHAPE_COUNT:
            self._reset_world()  # the only way to make PyBullet free shapes, textures and removed bodies
        while self._bodies:
            self.client.removeBody(self._bodies.pop())
        for key, owner, x, y, heading, colours in instances:
            link_shapes = self._link_cache.get(key) or self._link_cache.setdefault(key, self._build_links(key))
            body = self._create_body(link_shapes, owner, x, y, heading)
            palette = [(1, 1, 1), *colours]
            for link, tint in enumerate(link_shapes.tints, -1):
                self.client.changeVisualShape(
                    body, link, textureUniqueId=link_shapes.texture, rgbaColor=(*palette[tint], 1)
                )
            self._bodies.append(body)
        self._created_count += len(instances)

    def _reset_world(self) -> None:
        self.client.resetSimulation()
        self._link_cache: dict[VisualShapeKey, _LinkShapes] = {}
        self._textures: dict[tuple[BodyAsset, int, int], int] = {}
        self._bodies: list[int] = []
        self.parts, self._created_count = np.zeros((1, 1), PART), 0
        # One triangle, since PyBullet visits every pixel of each triangle's bounding box.
        angles = np.arange(3) * 2 * np.pi / 3
        ground = make_polygon(2 * _GROUND_RADIUS * np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1), _WHITE)
        link_shapes = _LinkShapes(
            [self._create_shape(ground, np.arange(1), 1.0)], np.array([(GROUND, -1, 0, 0, 0)], PART), [], -1
        )
        self._create_body(link_shapes, -1, 0, 0, 0)

    def _build_links(self, key: VisualShapeKey) -> _LinkShapes:
        mesh = get_mesh(key.model, key.detail, key.pose)
        # PyBullet has one colour and one texture a link. Each finish gets a link, and each triangle a texel.
        finishes, finish_indices = np.unique(mesh.materials[mesh.triangles[:, 0], 3:], axis=0, return_inverse=True)
        shapes, parts, tints = [], [], []
        for index, (tint, *finish) in enumerate(finishes.tolist()):
            faces = np.flatnonzero(finish_indices == index)
            for start in range(0, len(faces), _MAX_TRIANGLES):
                shapes.append(self._create_shape(mesh, faces[start : start + _MAX_TRIANGLES], key.stretch))
                parts.append((SURFACE, -1, *finish))
                tints.append(int(tint))
        if key.footprint:
            corners = np.array([(1, 1, 0), (-1, 1, 0), (-1, -1, 0), (1, -1, 0)]) * key.model.size * (0.48, 0.5, 0)
            shapes.append(
                self._create_shape(
                    make_polygon(corners, _WHITE).translate_vertices((0, 0, 0.01)), np.arange(2), key.stretch
                )
            )
            parts.append((FOOTPRINT, -1, 0, 0, 0))
        if key[:3] not in self._textures:
            self._textures[key[:3]] = self._create_texture(mesh)
        return _LinkShapes(shapes, np.array(parts, PART), tints, self._textures[key[:3]])

    def _create_shape(self, mesh: Mesh, faces: np.ndarray, stretch: Any) -> int:
        corners, side = mesh.triangles[faces].ravel(), _compute_texture_side(mesh)
        texels = np.stack([faces % side + 0.5, side - faces // side - 0.5], 1) / side
        lists: dict[str, list[Any]] = {
            "vertices": self._reuse_rows("vertices", mesh.vertices[corners] * stretch / UNIT),
            "normals": self._reuse_rows("normals", mesh.normals[corners] / stretch),
            "uvs": self._reuse_rows("uvs", texels.repeat(3, 0)),
            "indices": list(range(len(corners))),
        }
        shape: int = self.client.createVisualShape(self.client.GEOM_MESH, rgbaColor=(1, 1, 1, 1), **lists)
        for values in lists.values():
            values.clear()  # PyBullet leaks a reference to each list argument
        return shape

    def _reuse_rows(self, name: str, values: np.ndarray) -> list[list[float]]:
        """Return `values.tolist()` in reused row lists, since PyBullet leaks a reference to each row."""
        rows = self._rows.setdefault(name, [])
        rows += [[] for _ in range(len(values) - len(rows))]
        for row, numbers in zip(rows, values.tolist(), strict=False):
            row[:] = numbers
        return rows[: len(values)]

    def _create_texture(self, mesh: Mesh) -> int:
        side, albedo = _compute_texture_side(mesh), mesh.materials[mesh.triangles, :3].mean(1)
        texels = np.resize(np.round(255 * np.sqrt(albedo.clip(0, 1))).astype(np.uint8), (side, side, 3))
        with tempfile.TemporaryDirectory(prefix="falsifier-") as directory:
            path = Path(directory, "albedo.bmp")
            Image.fromarray(texels).save(path)
            return int(self.client.loadTexture(str(path)))

    def _create_body(self, link_shapes: _LinkShapes, owner: int, x: float, y: float, heading: float) -> int:
        links = len(link_shapes.shapes) - 1
        body: int = self.client.createMultiBody(
            basePosition=(x / UNIT, y / UNIT, 0),
            baseOrientation=(0, 0, math.sin(heading / 2), math.cos(heading / 2)),
            baseVisualShapeIndex=link_shapes.shapes[0],
            linkVisualShapeIndices=link_shapes.shapes[1:],
            linkMasses=[0] * links,
            linkCollisionShapeIndices=[-1] * links,
            linkPositions=[(0, 0, 0)] * links,
            linkOrientations=[_UPRIGHT] * links,
            linkInertialFramePositions=[(0, 0, 0)] * links,
            linkInertialFrameOrientations=[_UPRIGHT] * links,
            linkParentIndices=[0] * links,
            linkJointTypes=[self.client.JOINT_FIXED] * links,
            linkJointAxis=[(0, 0, 1)] * links,
        )
        rows, columns = self.parts.shape
        if body + 1 >= rows or links >= columns:
            grown = np.zeros((max(rows, body + 2), max(columns, links + 1)), PART)
            grown[:rows, :columns] = self.parts
            self.parts = grown
        self.parts[1 + body, : links + 1] = link_shapes.parts
        self.parts["owner"][1 + body] = owner
        return body


def _compute_texture_side(mesh: Mesh) -> int:
    return math.ceil(math.sqrt(len(mesh.triangles)))
