"""OBJ and MTL files in the forms that exporters and editors write."""

import numpy as np
import pytest
import trimesh
from PIL import Image

from falsifier.errors import InputError
from falsifier.renderers.meshes import load_model

# A tetrahedron with legs of 2, 1.5 and 4 m along x, y and z, and one unused vertex.
VERTICES = "v 0 0 0\nv 2 0 0\nv 0 1.5 0\nv 0 0 4\nv 0 9 0\n"
FACES = "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
SOLID = VERTICES + FACES
# A square that faces +z and shows the whole texture.
SQUARE = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nusemtl paint\nf 1/1 2/2 3/3 4/4\n"


@pytest.fixture
def load_obj(tmp_path):
    def write_and_load(content, library=None):
        if library is not None:
            (tmp_path / "my model.mtl").write_text(library, encoding="utf-8-sig", newline="\r\n")
            content = "mtllib my model.mtl\n" + content
        (tmp_path / "model.obj").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_model(tmp_path / "model.obj")

    return write_and_load


def convert_to_trimesh(model):
    return trimesh.Trimesh(model.mesh(0, 0).vertices, model.mesh(0, 0).triangles, process=False)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(SOLID.encode("utf-8-sig"), id="byte_order_mark"),
        pytest.param(("# Größe\n" + SOLID).encode("cp1252"), id="cp1252"),
        pytest.param(SOLID.replace(" ", "\t"), id="tabs"),
        pytest.param(SOLID.replace("\n", "\n  "), id="indented"),
        pytest.param(SOLID.replace("\n", "\r"), id="carriage_returns"),
        pytest.param(SOLID.replace("\n", " #note\n"), id="trailing_comments"),
        pytest.param("# C:\\models\\\n" + SOLID.replace("v 2", "v \\\n2"), id="continuation"),
        pytest.param(VERTICES.replace("\n", " 1.0\n") + FACES, id="weights"),
        pytest.param(FACES + VERTICES, id="faces_first"),
        pytest.param(SOLID.replace("f 1 3 2", "vn nan nan nan\nf 1//1 3//1 2//1\nl 1 5"), id="mixed_faces"),
        pytest.param("mtllib absent.mtl\nusemtl (null)\n" + SOLID, id="unused_library"),
        pytest.param(VERTICES + "f -5 -3 -4\nf -5 -4 -2\nv 7 7 7\nf -6 -3 -4\nf -5 -4 -3\nv 8 8 8", id="relative"),
    ],
)
def test_equivalent_forms_give_the_same_solid(load_obj, content):
    model = load_obj(content)
    assert model.size == pytest.approx((4, 2, 1.5))
    assert convert_to_trimesh(model).volume == pytest.approx(4 * 2 * 1.5 / 6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SOLID.replace(".", ","), "line 3: .*decimal point"),
        (SOLID.encode("utf-16"), "UTF-16"),
        (SOLID + "f 1 2", "line 10: a face needs at least 3"),
        (SOLID + "f 0 1 2", "index 0 is out of range"),
        (SOLID + "f 1 2 6", "index 6 is out of range"),
        (SOLID + "f -1 -2 -6", "index -6 is out of range"),
        (SOLID + "v 1 2", "line 10: expected 3"),
        (SOLID + "cstype bspline\nsurf 0 1 0 1 1 2 3 4", "free-form surfaces"),
        (SOLID + "call wheel.obj", "'call' is not a supported"),
        ("mtllib absent.mtl\nusemtl paint\n" + SOLID, "absent.mtl, which is missing"),
    ],
)
def test_malformed_obj_is_refused_with_its_cause(load_obj, content, message):
    with pytest.raises(InputError, match=message):
        load_obj(content)


@pytest.mark.parametrize("first_corner", range(6))
def test_concave_polygon_keeps_its_area(load_obj, first_corner):
    outline = np.roll([(0, 0), (3, 0), (3, 1), (1, 1), (1, 3), (0, 3)], first_corner, axis=0)
    model = load_obj("".join(f"v {x} {y} 0\n" for x, y in outline) + "f 1 2 3 4 5 6")
    assert convert_to_trimesh(model).area == pytest.approx(2 * 5)  # both sides of the L


@pytest.mark.parametrize(
    "arguments",
    [
        "maps/red paint.png",
        "-s 2 2 1 -o 0.5 -bm 1 -clamp on maps/red paint.png",
        "maps\\red paint.png",
        '"MAPS/Red Paint.PNG"',
        "C:\\Users\\someone\\spare.png",
    ],
)
def test_texture_path_is_resolved(load_obj, tmp_path, arguments):
    for path in (tmp_path / "maps/red paint.png", tmp_path / "textures/spare.png"):
        path.parent.mkdir()
        Image.new("RGB", (2, 2), "red").save(path)
    model = load_obj(SQUARE, f"newmtl paint\nKd 0.5 0.5 0.5\nmap_Kd {arguments}\n")
    assert (model.mesh(0, 0).materials[:, :4] == (1, 0, 0, 0)).all()


@pytest.mark.parametrize(("options", "centre"), [("", (0.375, 0.625)), ("-o 0.25 0 ", (0.125, 0.625))])
def test_texture_detail_inside_a_face_is_drawn_at_its_position(load_obj, tmp_path, options, centre):
    image = Image.new("RGB", (4, 4))
    image.putpixel((1, 1), (255, 0, 0))
    image.save(tmp_path / "dot.png")
    mesh = load_obj(SQUARE, f"newmtl paint\nmap_Kd {options}dot.png\n").mesh(0, 0)
    _, left, up = mesh.vertices[mesh.materials[:, 0] == 1].mean(axis=0)
    assert (left + 0.5, up) == pytest.approx(centre, abs=0.02)


@pytest.mark.parametrize(
    ("library", "message"),
    [
        ("newmtl paint\nmap_Kd maps/absent.png", "maps/absent.png, which is missing"),
        ("newmtl paint\nmap_Kd model.obj", "Could not decode the texture .*model.obj"),
        ("newmtl other\nKd 1 0 0", "material 'paint', which my model.mtl does not define"),
        ("newmtl paint\nKd 0,5 0,5 0,5", r"model\.mtl, line 2: .*decimal point"),
        ("newmtl paint\nd 0", "not transparent"),
    ],
)
def test_unusable_material_is_refused_with_its_cause(load_obj, library, message):
    with pytest.raises(InputError, match=message):
        load_obj(SQUARE, library)


def test_each_face_takes_its_own_material(load_obj):
    content = VERTICES + "usemtl Material #1\nf 1 3 2\nusemtl Material #2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    mesh = load_obj(content, "newmtl Material #1\nKd 1 0 0\nnewmtl Material #2\nKd 0.5\n").mesh(0, 0)
    assert mesh.materials[mesh.triangles[:, 0], :3].tolist() == [[1, 0, 0]] + [[0.25] * 3] * 3
