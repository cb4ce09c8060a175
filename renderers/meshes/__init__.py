"""The built-in models, whose meshes are made by code, and models from users' mesh files."""

from functools import cache

from falsifier.renderers.meshes import people, roadside, vehicles
from falsifier.renderers.meshes.files import load_model
from falsifier.renderers.meshes.shapes import DETAILS, Mesh
from falsifier.world.state import BodyAsset

__all__ = ["CARS", "DETAILS", "MODELS", "POSES", "Mesh", "get_mesh", "load_model"]

POSES = 8
"""How many meshes one cycle of a gait has."""

_CARS = {
    "hatchback": vehicles.CarStyle((4.023, 1.712, 1.427), (0.04, 0.15, 0.56, 0.75), belt=0.93),  # Euro NCAP's target
    "sedan": vehicles.CarStyle((4.65, 1.8, 1.42), (0.14, 0.3, 0.56, 0.73), belt=0.94),
    "estate": vehicles.CarStyle((4.7, 1.8, 1.47), (0.03, 0.11, 0.57, 0.73), belt=0.94),
    "suv": vehicles.CarStyle((4.5, 1.86, 1.64), (0.035, 0.13, 0.57, 0.73), belt=1.08, clearance=0.26, wheel=0.35),
    "coupe": vehicles.CarStyle((4.4, 1.82, 1.31), (0.11, 0.34, 0.52, 0.7), belt=0.88, clearance=0.17),
}
_BUILDINGS = {
    "house": roadside.BuildingStyle((11, 9, 9), roof=2.8),
    "shop": roadside.BuildingStyle((16, 10, 6.6)),
    "flats": roadside.BuildingStyle((16, 12, 12.8)),
}
CARS = tuple(_CARS)

MODELS = {
    model.name: model
    for model in [
        *(BodyAsset(name, "car", style.size, style) for name, style in _CARS.items()),
        BodyAsset("truck", "truck", (7.5, 2.4, 3.3), vehicles.build_truck, shades=True),
        BodyAsset("adult", "person", (0.6, 0.5, 1.8), people.PedestrianStyle(1.8), stride=1.45),
        BodyAsset("child", "person", (0.4, 0.33, 1.154), people.PedestrianStyle(1.154, head=1.35), stride=0.95),
        BodyAsset("cyclist", "bicycle", (1.89, 0.5, 1.76), people.build_cyclist, stride=4.0),
        BodyAsset("cone", None, (0.4, 0.4, 0.7), roadside.build_cone),
        BodyAsset("tree", None, (4.6, 4.6, 7), roadside.build_tree),
        BodyAsset("conifer", None, (3.6, 3.6, 9), roadside.build_conifer),
        BodyAsset("lamp-post", None, (0.2, 0.2, 7), roadside.build_lamp_post),
        *(BodyAsset(name, None, style.size, style, shades=True) for name, style in _BUILDINGS.items()),
    ]
}


@cache
def get_mesh(model: BodyAsset, detail: int, pose: int = 0) -> Mesh:
    """Return the cached mesh of `model`.

    Args:
        model: A value of `MODELS`, or the result of `load_model`.
        detail: The level of detail, from 0 (finest) to `DETAILS` - 1.
        pose: The index in the gait cycle, from 0 to `POSES` - 1.
    """
    return model.mesh(detail, pose / POSES)
