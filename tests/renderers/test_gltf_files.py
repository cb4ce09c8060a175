"""Features of glTF 2.0, with values worked out from its specification."""

import base64
import json

import numpy as np
import pytest
import trimesh
from PIL import Image

from falsifier.errors import InputError
from falsifier.renderers.meshes import load_model

SQUARE = np.array([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)], np.float32)
COMPONENT_TYPES = {"uint8": 5121, "int16": 5122, "uint16": 5123, "float32": 5126}


class GltfAssetBuilder:
    """A unit square that faces +z, which a test edits before it loads it."""

    def __init__(self, directory):
        self.directory = directory
        self.root = {"asset": {"version": "2.0"}, "buffers": [], "bufferViews": [], "accessors": []}
        self.attributes = {"POSITION": self.add_accessor(SQUARE)}
        self.primitive = {"attributes": self.attributes, "indices": self.add_accessor(np.uint8([0, 1, 2, 0, 2, 3]))}
        self.nodes = [{"mesh": 0}]
        self.root |= {"meshes": [{"primitives": [self.primitive]}], "nodes": self.nodes}

    def add_accessor(self, values, **fields):
        index, size = len(self.root["accessors"]), values.nbytes
        uri = "data:application/octet-stream;base64," + base64.b64encode(values.tobytes()).decode()
        self.root["buffers"].append({"uri": uri, "byteLength": size})
        self.root["bufferViews"].append({"buffer": index, "byteLength": size})
        kind = {1: "SCALAR", 16: "MAT4"}.get(values[0].size, f"VEC{values[0].size}")
        layout = {"componentType": COMPONENT_TYPES[values.dtype.name], "count": len(values), "type": kind}
        self.root["accessors"].append({"bufferView": index} | layout | fields)
        return index

    def add_texture(self, texels, **texture_info):
        Image.fromarray(np.uint8([texels])).save(self.directory / "my paint.png")
        self.attributes["TEXCOORD_0"] = self.add_accessor(SQUARE[:, :2] / 2)
        self.primitive["material"] = 0
        material = {"pbrMetallicRoughness": {"baseColorTexture": {"index": 0} | texture_info}}
        self.root |= {"images": [{"uri": "my%20paint.png"}], "textures": [{"source": 0}], "materials": [material]}

    def load_model(self):
        (self.directory / "asset.gltf").write_text(json.dumps(self.root), encoding="utf-8-sig")
        return load_model(self.directory / "asset.gltf")

    def assert_rectangle(self, width, height):
        model = self.load_model()
        mesh = model.mesh(0, 0)
        assert model.size == pytest.approx((0.02, width, height))
        assert trimesh.Trimesh(mesh.vertices, mesh.triangles).area == pytest.approx(2 * width * height)

    def assert_colour(self, colour):
        assert np.unique(self.load_model().mesh(0, 0).materials[:, :4], axis=0).tolist() == [[*colour, 0]]


@pytest.fixture
def asset(tmp_path):
    return GltfAssetBuilder(tmp_path)


@pytest.mark.parametrize("name", ["KHR_draco_mesh_compression", "EXT_meshopt_compression", "VENDOR_unknown"])
def test_required_extension_is_refused_by_name(asset, name):
    asset.root["extensionsRequired"] = ["KHR_materials_unlit", name]
    with pytest.raises(InputError, match=f"extension {name}, which is not supported"):
        asset.load_model()


def test_optional_draco_loads_only_with_uncompressed_data(asset):
    asset.primitive["extensions"] = {"KHR_draco_mesh_compression": {}}
    asset.assert_rectangle(1, 1)
    del asset.root["accessors"][0]["bufferView"]
    with pytest.raises(InputError, match="KHR_draco_mesh_compression"):
        asset.load_model()


def test_gpu_instancing_is_refused_by_name(asset):
    asset.nodes[0]["extensions"] = {"EXT_mesh_gpu_instancing": {}}
    with pytest.raises(InputError, match="EXT_mesh_gpu_instancing"):
        asset.load_model()


@pytest.mark.parametrize(("mode", "indices"), [(5, [0, 1, 3, 2]), (6, [0, 1, 2, 3])], ids=["strip", "fan"])
def test_strip_and_fan_are_triangulated(asset, mode, indices):
    asset.primitive |= {"mode": mode, "indices": asset.add_accessor(np.uint16(indices))}
    asset.assert_rectangle(1, 1)


def test_integers_may_have_a_decimal_point(asset):
    asset.root = json.loads(json.dumps(asset.root), parse_int=float)
    asset.assert_rectangle(1, 1)


def test_quantised_interleaved_positions_are_normalised(asset):
    padded = np.int16(np.pad(SQUARE * 32767, [(0, 0), (0, 1)]))
    asset.attributes["POSITION"] = asset.add_accessor(padded, normalized=True, type="VEC3")
    asset.root["bufferViews"][-1]["byteStride"] = 8
    asset.assert_rectangle(1, 1)


def test_sparse_accessor_replaces_values(asset):
    indices = {"bufferView": asset.add_accessor(np.uint8([2, 3])), "componentType": 5121}
    values = {"bufferView": asset.add_accessor(np.float32([(1, 3, 0), (0, 3, 0)]))}
    asset.root["accessors"][0]["sparse"] = {"count": 2, "indices": indices, "values": values}
    asset.assert_rectangle(1, 3)


def test_node_transforms_compose_and_hidden_nodes_are_omitted(asset):
    asset.nodes[0]["scale"] = (-3, 1, 1)
    asset.nodes += [
        {"children": [0, 2], "rotation": (0, 0, 0.5**0.5, 0.5**0.5), "scale": (1, 2, 1)},
        {"mesh": 0, "translation": (9, 9, 9), "extensions": {"KHR_node_visibility": {"visible": False}}},
        {"mesh": 0, "translation": (9, 9, 9)},
    ]
    asset.root |= {"scene": 1, "scenes": [{"nodes": [3]}, {"nodes": [1]}]}
    asset.assert_rectangle(2, 3)


def test_default_morph_weights_are_applied(asset):
    asset.primitive["targets"] = [{"POSITION": asset.add_accessor(SQUARE * 2)}]
    asset.root["meshes"][0]["weights"] = [0.5]
    asset.assert_rectangle(2, 2)


def test_skin_replaces_the_node_transform(asset):
    asset.attributes["JOINTS_0"] = asset.add_accessor(np.zeros((4, 4), np.uint8))
    asset.attributes["WEIGHTS_0"] = asset.add_accessor(np.float32([(1, 0, 0, 0)] * 4))
    inverse_bind = asset.add_accessor(np.float32([np.diag([0.5, 1, 1, 1])]))
    asset.root["skins"] = [{"joints": [1], "inverseBindMatrices": inverse_bind}]
    asset.nodes[:] = [{"mesh": 0, "skin": 0, "scale": (0.01, 0.01, 0.01)}, {"scale": (4, 3, 1)}]
    asset.assert_rectangle(2, 3)


def test_vertex_colours_multiply_the_texture(asset):
    asset.add_texture([(255, 255, 0), (0, 0, 255)])
    asset.attributes["COLOR_0"] = asset.add_accessor(np.uint16([(0, 65535, 65535)] * 4), normalized=True)
    asset.assert_colour((0, 1, 0))


@pytest.mark.parametrize(
    "texture_info", [{"texCoord": 1}, {"extensions": {"KHR_texture_transform": {"offset": (0.5, 0)}}}]
)
def test_texture_coordinates_follow_the_material(asset, texture_info):
    asset.add_texture([(255, 0, 0), (0, 0, 255)], **texture_info)
    asset.attributes["TEXCOORD_1"] = asset.add_accessor(SQUARE[:, :2] / 2 + 0.5)
    asset.assert_colour((0, 0, 1))


def test_transparent_part_is_omitted(asset):
    asset.root["materials"] = [{"alphaMode": "BLEND", "pbrMetallicRoughness": {"baseColorFactor": (0, 0, 0, 0)}}]
    large_square = {"attributes": {"POSITION": asset.add_accessor(SQUARE * 5)}, "material": 0}
    asset.root["meshes"][0]["primitives"].append(asset.primitive | large_square)
    asset.assert_rectangle(1, 1)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ({"images": [{"uri": "absent.png"}]}, "absent.png, which is missing"),
        ({"textures": [{"extensions": {"KHR_texture_basisu": {"source": 0}}}]}, "KHR_texture_basisu"),
        ({"buffers": [{"uri": "absent.bin"}] * 3}, "absent.bin, which is missing"),
        ({"buffers": [{"uri": "data:;base64,AAAA"}] * 3}, "truncated"),
        ({"nodes": [{"mesh": 0, "children": [0]}], "scenes": [{"nodes": [0]}]}, "its own ancestor"),
    ],
)
def test_broken_reference_is_refused_with_its_cause(asset, replacement, message):
    asset.add_texture([(255, 0, 0)])
    asset.root |= replacement
    with pytest.raises(InputError, match=message):
        asset.load_model()
