from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

from falsifier.errors import InputError
from falsifier.loop.camera import Camera
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving import Actor, load_model

VEHICLES = Path(__file__).parents[3] / "shared/data/meshes"


def build_box_mesh(colour=None):
    """4 m long, 2 m wide and 1 m tall in glTF's axes, far from the origin."""
    mesh = trimesh.creation.box((2, 1, 4)).apply_translation((10, 20, 30))
    if colour:
        mesh.visual.vertex_colors = colour
    return mesh


def render_model(street, model):
    state, renderer = street(Actor(model, ahead=5, colour="red")), Rasteriser(Camera())
    truth = renderer.render_labels(state, maps=True)
    return truth, renderer.render(state)[0][truth.masks[0] == 1].mean(0)


@pytest.mark.parametrize("name", ["crate.obj", "crate.glb", "CRATE.GLB"])
def test_mesh_file_preserves_size_and_colour(build_state, tmp_path, name):
    build_box_mesh((0, 0, 255, 255)).export(tmp_path / name, file_type=name[-3:].lower())
    model = load_model(tmp_path / name, "truck")
    assert model.size == pytest.approx((4, 2, 1))
    truth, colour = render_model(build_state, model)
    assert truth.whole_boxes[0, 0, 2] - truth.whole_boxes[0, 0, 0] == pytest.approx(2 * Camera().focal / 6.7, rel=0.02)
    assert colour.argmax() == 2


def test_uncoloured_mesh_uses_actor_colour(build_state, tmp_path):
    build_box_mesh().export(tmp_path / "crate.obj")
    assert render_model(build_state, load_model(tmp_path / "crate.obj"))[1].argmax() == 0


def test_gltf_material_sets_colour(build_state, tmp_path):
    mesh = build_box_mesh()
    mesh.visual = trimesh.visual.TextureVisuals(
        material=trimesh.visual.material.PBRMaterial(baseColorFactor=(0, 200, 0))
    )
    for name, content in trimesh.exchange.gltf.export_gltf(trimesh.Scene(mesh)).items():
        (tmp_path / name).write_bytes(content)
    assert render_model(build_state, load_model(tmp_path / "model.gltf"))[1].argmax() == 1


def test_obj_colour_requires_material(tmp_path):
    faces = "v 0 0 0\nv 1 0 0\nv 0 1 1\nvt 0 0\nvt 1 0\nvt 0 1\nf 1/1 2/2 3/3\n"
    (tmp_path / "bare.obj").write_text(faces)
    assert load_model(tmp_path / "bare.obj").mesh(0, 0).materials[0, :4].tolist() == [1, 1, 1, 1]
    for name in ("green", "material_0"):
        (tmp_path / "a.mtl").write_text(f"newmtl {name}\nKd 0 1 0\n")
        (tmp_path / "green.obj").write_text(f"mtllib a.mtl\nusemtl {name}\n{faces}")
        assert load_model(tmp_path / "green.obj").mesh(0, 0).materials[0, :4].tolist() == [0, 1, 0, 0]


def test_gltf_texture_is_multiplied_by_factor(tmp_path):
    mesh, texture = build_box_mesh(), Image.new("RGB", (2, 2), (255, 255, 0))
    material = trimesh.visual.material.PBRMaterial(baseColorFactor=(255, 0, 255), baseColorTexture=texture)
    mesh.visual = trimesh.visual.TextureVisuals(uv=np.full((8, 2), 0.5), material=material)
    mesh.export(tmp_path / "a.glb")
    assert load_model(tmp_path / "a.glb").mesh(0, 0).materials[0, :4].tolist() == [1, 0, 0, 0]


def test_axes_and_height_are_configurable(tmp_path):
    build_box_mesh().export(tmp_path / "crate.obj")
    assert load_model(tmp_path / "crate.obj", forward="x", up="z", height=2).size == pytest.approx((1, 0.5, 2))


@pytest.mark.parametrize(
    "name, content, arguments, message",
    [
        ("none.obj", None, {}, "no file"),
        ("a.fbx", b"", {}, "Unknown mesh format"),
        ("empty.obj", b"# nothing\n", {}, "0 triangles"),
        ("cut.glb", b"glTF\x02", {}, "Could not read"),
        ("flat.obj", b"v 0 0 0\nv 1 0 0\nv 0 0 1\nf 1 2 3\n", {}, "flat"),
        ("mm.obj", b"v 0 0 0\nv 900 0 0\nv 0 1500 900\nf 1 2 3\n", {}, "1500 m tall"),
        ("inch.obj", b"v 0 0 0\nv 70 0 0\nv 0 59 170\nf 1 2 3\n", {"category": "car"}, "59 m tall"),
        ("line.obj", b"v 0 0 0\nv .1 .2 .3\nv .3 .6 .9\nf 1 2 3\n", {}, "0 triangles that have an area"),
        ("nan.obj", b"v 0 0 0\nv 1 0 nan\nv 0 1 1\nf 1 2 3\n", {}, "not finite"),
        ("lfs.glb", b"version https://git-lfs.github.com/spec/v1", {}, "git lfs pull"),
        ("short.glb", b"glTF\2\0\0\0\x63\0\0\0\0\0\0\0JSON", {}, "truncated: it has 20 of 99 bytes"),
        ("old.gltf", b'{"asset": {"version": "1.0"}}', {}, "glTF 1.0"),
        ("a.obj", b"", {"height": -1}, "height must be"),
        ("a.obj", b"", {"category": "cars"}, "Did you mean 'car'"),
        ("a.obj", b"", {"up": "-z"}, "different axes"),
    ],
)
def test_invalid_mesh_file_is_reported(tmp_path, name, content, arguments, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / name, **arguments)


def test_normals_are_finite_on_a_mesh_with_degenerate_faces(tmp_path):
    (tmp_path / "a.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 1\nv 2 0 0\nf 1 2 3\nf 1 2 4\n")
    assert np.isfinite(load_model(tmp_path / "a.obj").mesh(0, 0).normals).all()


@pytest.mark.parametrize("name", ["ball.obj", "ball.glb", "model.gltf"])
def test_too_many_triangles_are_refused_before_the_file_is_parsed(tmp_path, monkeypatch, name):
    ball = trimesh.Scene(trimesh.creation.icosphere(1))
    for file, content in trimesh.exchange.gltf.export_gltf(ball).items():
        (tmp_path / file).write_bytes(content)
    ball.export(tmp_path / "ball.obj")
    ball.export(tmp_path / "ball.glb")
    monkeypatch.setattr("falsifier.renderers.meshes.files.MAX_TRIANGLES", 80)
    load_model(tmp_path / name)
    monkeypatch.setattr("falsifier.renderers.meshes.files.MAX_TRIANGLES", 79)
    monkeypatch.delattr("falsifier.renderers.meshes.obj._parse_face")
    monkeypatch.delattr("falsifier.renderers.meshes.gltf._read_instance")
    with pytest.raises(InputError, match="80 triangles or more"):
        load_model(tmp_path / name)


def test_instances_are_counted_before_they_are_copied(tmp_path, monkeypatch):
    scene = trimesh.Scene({"ball": trimesh.creation.icosphere(5)})
    for index in range(49):
        scene.graph.update(f"copy{index}", geometry="ball")
    scene.export(tmp_path / "balls.glb")
    monkeypatch.delattr("falsifier.renderers.meshes.gltf._read_instance")
    with pytest.raises(InputError, match="1,024,000 triangles"):
        load_model(tmp_path / "balls.glb")


@pytest.mark.parametrize("extents", [(4.5, 1.5, 1.8), (1.8, 4.5, 1.5)], ids=["sideways", "upright"])
def test_misaligned_vehicle_is_refused_unless_axes_are_given(tmp_path, extents):
    trimesh.creation.box(extents).export(tmp_path / "car.glb")
    with pytest.raises(InputError, match="Pass the file's axes"):
        load_model(tmp_path / "car.glb", "car")
    assert load_model(tmp_path / "car.glb", "car", forward="+z").size == pytest.approx(np.roll(extents, 1))


@pytest.mark.parametrize("name", ["sign.obj", "sign.glb"])
@pytest.mark.parametrize("winding", [1, -1])
def test_flat_sign_is_visible_from_both_sides(build_state, tmp_path, name, winding):
    vertices = [(-1, 0, 0), (1, 0, 0), (1, 2, 0), (-1, 2, 0)]
    trimesh.Trimesh(vertices, np.array([(0, 1, 2), (0, 2, 3)])[:, ::winding]).export(tmp_path / name)
    model = load_model(tmp_path / name, "truck")
    assert model.size == pytest.approx((0.02, 2, 2))
    truth, colour = render_model(build_state, model)
    assert (truth.masks[0] == 1).sum() == pytest.approx((2 * Camera().focal / 6.7) ** 2, rel=0.05)
    assert colour.argmax() == 0


@pytest.mark.parametrize("winding", [1, -1])
def test_closed_mesh_is_wound_outwards_and_not_duplicated(tmp_path, winding):
    trimesh.Trimesh(build_box_mesh().vertices, build_box_mesh().faces[:, ::winding]).export(tmp_path / "crate.obj")
    mesh = load_model(tmp_path / "crate.obj").mesh(0, 0)
    oracle = trimesh.Trimesh(mesh.vertices, mesh.triangles, process=False)
    assert (len(mesh.triangles), oracle.volume) == (12, pytest.approx(8))
    np.testing.assert_allclose(mesh.normals[mesh.triangles[:, 0]], oracle.face_normals, atol=1e-9)


@pytest.mark.skipif(not VEHICLES.exists(), reason="../shared/data is absent")
@pytest.mark.parametrize("name", ["bus", "hatchback", "suv"])
def test_gazebo_vehicle_loads_with_its_textures(name):
    path = VEHICLES / name / "meshes" / f"{name}.obj"
    model = load_model(path, "car", height=2, forward="-y", up="+z")
    width, length, height = trimesh.load_scene(path).extents
    assert model.size == pytest.approx((2 * length / height, 2 * width / height, 2))
    assert np.ptp(model.mesh(0, 0).materials[:, 0]) > 0.3
