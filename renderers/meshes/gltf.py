"""Reads the default scene of a glTF 2.0 file, in its rest pose."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.renderers.meshes.gltf_document import GltfDocument
from falsifier.renderers.meshes.surfaces import (
    COLOUR,
    MIN_BLEND_ALPHA,
    NORMAL,
    POSITION,
    REPEAT,
    UV,
    Surface,
    Texture,
    create_corners,
    transform_corners,
)

_Json = dict[str, Any]

_TRIANGLES, _STRIP = 4, 5  # 6 is a fan, and the lower modes are points and lines, which have no area


def read_gltf(path: Path, check_triangle_count: Callable[[int], None]) -> list[Surface]:
    """Return one surface for each instance of a primitive in a `.gltf` or `.glb` file.

    Args:
        path: The glTF file.
        check_triangle_count: Called with the triangle count of all instances before any of them is decoded.

    Raises:
        InputError: The file needs an unsupported extension, or a buffer or texture is missing or malformed.
    """
    document = GltfDocument(path)
    nodes = document.root.get("nodes", [])
    world_matrices, visible_indices = _traverse_scene(document)
    instances = [
        (index, primitive)
        for index in visible_indices
        if "mesh" in nodes[index]
        for primitive in document.root["meshes"][nodes[index]["mesh"]]["primitives"]
        if primitive.get("mode", _TRIANGLES) >= _TRIANGLES and "POSITION" in primitive["attributes"]
    ]
    check_triangle_count(sum(_count_triangles(document, primitive) for _, primitive in instances))
    return [_read_instance(document, index, primitive, world_matrices) for index, primitive in instances]


def _traverse_scene(document: GltfDocument) -> tuple[dict[int, np.ndarray], list[int]]:
    """Return the world matrix of every node, and the indices of the visible nodes of the default scene."""
    root = document.root
    nodes = root.get("nodes", [])
    parentless = sorted(set(range(len(nodes))) - {child for node in nodes for child in node.get("children", [])})
    scene = root["scenes"][root.get("scene", 0)].get("nodes", []) if root.get("scenes") else parentless
    scene_roots = set(scene)
    stack = [(index, np.eye(4), index in scene_roots) for index in sorted({*parentless, *scene})]
    world_matrices, visible_indices = {}, []
    while stack:
        index, parent_matrix, is_visible = stack.pop()
        if index in world_matrices:
            raise InputError(f"Node {index} of {document.path} has several parents, or is its own ancestor.")
        node = nodes[index]
        world_matrices[index] = parent_matrix @ _compute_local_matrix(node)
        if is_visible := is_visible and _get_extension(node, "KHR_node_visibility").get("visible", True):
            visible_indices.append(index)
        stack += [(child, world_matrices[index], is_visible) for child in node.get("children", [])]
    return world_matrices, sorted(visible_indices)


def _get_extension(item: _Json, name: str) -> _Json:
    return item.get("extensions", {}).get(name, {})


def _compute_local_matrix(node: _Json) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    if "matrix" in node:
        return np.reshape(node["matrix"], (4, 4)).T
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(node.get("rotation", (0, 0, 0, 1))).as_matrix() * node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _count_triangles(document: GltfDocument, primitive: _Json) -> int:
    count = document.root["accessors"][primitive.get("indices", primitive["attributes"]["POSITION"])]["count"]
    return count // 3 if primitive.get("mode", _TRIANGLES) == _TRIANGLES else max(count - 2, 0)


def _read_triangles(document: GltfDocument, primitive: _Json, vertex_count: int) -> np.ndarray:
    has_indices, mode = "indices" in primitive, primitive.get("mode", _TRIANGLES)
    indices = document.read_accessor(primitive["indices"])[:, 0].astype(int) if has_indices else np.arange(vertex_count)
    if indices.max(initial=0) >= vertex_count:
        raise InputError(f"{document.path} has the index {indices.max()} in a primitive of {vertex_count} vertices.")
    if mode == _TRIANGLES:
        return indices.reshape(-1, 3)
    start = np.arange(len(indices) - 2)
    if mode == _STRIP:
        return indices[np.stack([start, start + 1 + start % 2, start + 2 - start % 2], axis=1)]
    return indices[np.stack([start + 1, start + 2, 0 * start], axis=1)]


def _read_instance(
    document: GltfDocument, index: int, primitive: _Json, world_matrices: dict[int, np.ndarray]
) -> Surface:
    node, attributes = document.root["nodes"][index], primitive["attributes"]
    # Without these extensions a reader sees a single instance, or vertices that are all zero.
    document.reject_extensions([name for name in node.get("extensions", {}) if name == "EXT_mesh_gpu_instancing"])
    if "bufferView" not in document.root["accessors"][attributes["POSITION"]]:
        document.reject_extensions([name for name in primitive.get("extensions", {}) if "compression" in name])
    triangles = _read_triangles(document, primitive, len(document.read_accessor(attributes["POSITION"])))
    corners = create_corners(document.read_accessor(attributes["POSITION"])[triangles])
    if "NORMAL" in attributes:
        corners[..., NORMAL] = document.read_accessor(attributes["NORMAL"])[triangles]
    morph_weights = node.get("weights", document.root["meshes"][node["mesh"]].get("weights", []))
    for weight, target in zip(morph_weights, primitive.get("targets", []), strict=False):
        if weight and "POSITION" in target:
            corners[..., POSITION] += weight * document.read_accessor(target["POSITION"])[triangles]
    matrix = world_matrices[index]
    if "skin" in node and "JOINTS_0" in attributes:
        matrix = _blend_joint_matrices(document, node["skin"], attributes, world_matrices)[triangles]
    elif np.linalg.det(matrix) < 0:  # a reflection reverses the winding
        corners, triangles = corners[:, ::-1], triangles[:, ::-1]
    return _apply_material(document, primitive, transform_corners(corners, matrix), triangles)


def _blend_joint_matrices(
    document: GltfDocument, skin_index: int, attributes: _Json, world_matrices: dict[int, np.ndarray]
) -> np.ndarray:
    """Return the (V, 4, 4) skinning matrices, which replace the matrix of the mesh's own node."""
    skin = document.root["skins"][skin_index]
    joint_matrices = np.array([world_matrices[joint] for joint in skin["joints"]])
    if "inverseBindMatrices" in skin:
        inverse_binds = document.read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4).swapaxes(1, 2)
        joint_matrices = joint_matrices @ inverse_binds[: len(joint_matrices)]
    joints, weights = (
        np.hstack([document.read_accessor(attributes[name]) for name in sorted(attributes) if name.startswith(prefix)])
        for prefix in ("JOINTS_", "WEIGHTS_")
    )
    return np.einsum("vj,vjab->vab", weights, joint_matrices[joints.astype(int)])


def _apply_material(document: GltfDocument, primitive: _Json, corners: np.ndarray, triangles: np.ndarray) -> Surface:
    attributes = primitive["attributes"]
    material = document.root["materials"][primitive["material"]] if "material" in primitive else {}
    if specular := _get_extension(material, "KHR_materials_pbrSpecularGlossiness"):
        factor, texture_info = specular.get("diffuseFactor"), specular.get("diffuseTexture")
    else:
        metallic = material.get("pbrMetallicRoughness", {})
        factor, texture_info = metallic.get("baseColorFactor"), metallic.get("baseColorTexture")
    if factor:
        corners[..., COLOUR][..., : len(factor)] *= factor
    if "COLOR_0" in attributes:
        colours = document.read_accessor(attributes["COLOR_0"])
        corners[..., COLOUR][..., : colours.shape[1]] *= np.clip(colours[triangles], 0, 1)
    texture = None
    if texture_info:
        corners[..., UV] = _read_uvs(document, attributes, texture_info)[triangles]
        texture = _read_texture(document, texture_info["index"])
    cutoffs = {"OPAQUE": 0.0, "MASK": material.get("alphaCutoff", 0.5), "BLEND": MIN_BLEND_ALPHA}
    has_colour = bool(factor or texture_info or "COLOR_0" in attributes)
    return Surface(corners, has_colour, texture, cutoffs[material.get("alphaMode", "OPAQUE")])


def _read_uvs(document: GltfDocument, attributes: _Json, texture_info: _Json) -> np.ndarray:
    transform = _get_extension(texture_info, "KHR_texture_transform")
    name = f"TEXCOORD_{transform.get('texCoord', texture_info.get('texCoord', 0))}"
    if name not in attributes:
        raise InputError(f"{document.path} has a texture on a primitive that has no {name}.")
    cosine, sine = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
    scaled = document.read_accessor(attributes[name]) * transform.get("scale", 1)
    return scaled @ np.array([[cosine, -sine], [sine, cosine]]) + transform.get("offset", 0)


def _read_texture(document: GltfDocument, index: int) -> Texture:
    texture = document.root["textures"][index]
    source = texture.get("source", _get_extension(texture, "EXT_texture_webp").get("source"))
    if source is None:
        document.reject_extensions(list(texture.get("extensions", {})))
        raise InputError(f"Texture {index} of {document.path} has no image.")
    sampler = document.root["samplers"][texture["sampler"]] if "sampler" in texture else {}
    return Texture(document.read_image(source), (sampler.get("wrapS", REPEAT), sampler.get("wrapT", REPEAT)))
