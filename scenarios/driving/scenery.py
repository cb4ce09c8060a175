"""Buildings, trees and lamp posts beside the road. An episode's seed decides them."""

import numpy as np

from falsifier.renderers.meshes import MODELS
from falsifier.world.state import Bodies, Road

_NAMES = list(MODELS)
_SIZES = np.array([model.size for model in MODELS.values()])
_WALLS = np.array(
    [(0.78, 0.72, 0.6), (0.62, 0.36, 0.28), (0.8, 0.8, 0.78), (0.55, 0.56, 0.58), (0.74, 0.62, 0.46), (0.5, 0.34, 0.3)]
)
_LEAVES = np.array([(0.24, 0.38, 0.14), (0.3, 0.42, 0.16), (0.2, 0.32, 0.15), (0.4, 0.42, 0.16)])
_BEHIND, _BEYOND = 25.0, 170.0  # metres of scenery before the start and past the farthest that the ego can get

# Each row of things: its models, their spacing, the share of places taken, the range of metres from the carriageway's
# edge, and its colours.
ROWS = [
    (("house", "shop", "flats"), 23.0, 0.75, (12.5, 17.0), _WALLS),
    (("tree", "tree", "conifer"), 19.0, 0.6, (4.6, 6.2), _LEAVES),
    (("lamp-post",), 44.0, 0.9, (2.7, 2.9), _WALLS),
]


def sample_uniform(seeds: np.ndarray, stream: int, count: int) -> np.ndarray:
    """(B, count) numbers in [0, 1). Each depends on its seed, stream and place alone, and so not on the batch."""
    bits = seeds.astype(np.uint64)[:, None] << np.uint64(32) | np.arange(count, dtype=np.uint64) + np.uint64(
        stream << 20
    )
    for shift, factor in ((32, 0x9E3779B97F4A7C15), (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(11)) / 2.0**53


def generate_scenery(seeds: np.ndarray, road: Road, start: np.ndarray, reach: np.ndarray) -> Bodies:
    """For an ego that starts at the station `start` and goes at most `reach` metres; both (B,)."""
    rows = [_generate_row(seeds, road, start, reach, index) for index in range(len(ROWS))]
    return Bodies(*(np.concatenate(parts, 1) for parts in zip(*(vars(row).values() for row in rows), strict=True)))


def _generate_row(seeds: np.ndarray, road: Road, start: np.ndarray, reach: np.ndarray, index: int) -> Bodies:
    names, spacing, occupancy, (nearest, farthest), palette = ROWS[index]
    span = reach[:, None] + _BEHIND + _BEYOND
    count = 2 * int(span.max() / spacing + 1)
    present, kind, slide, back, tall, colour, tone, turn = (
        sample_uniform(seeds, 8 * index + i, count) for i in range(8)
    )
    along, side = np.arange(count) // 2 * spacing, np.where(np.arange(count) % 2, 1, -1)
    lanes = np.where(side > 0, road.lanes_left[:, None], road.lanes_right[:, None])
    offset = side * ((lanes + 0.5) * road.lane_width[:, None] + nearest + back * (farthest - nearest))
    x, y, heading = road.to_world(start[:, None] - _BEHIND + along + 0.25 * spacing * (slide + side), offset)
    model = np.array([_NAMES.index(name) for name in names], np.int32)[(kind * len(names)).astype(int)]
    size = _SIZES[model] * (0.85 + 0.3 * tall[..., None])
    if "lamp-post" in names:
        heading = heading - side * np.pi / 2
    elif "tree" in names:
        heading = 2 * np.pi * turn
    # A road that turns through more than a half circle would bring its scenery back onto the start.
    absent = (present > occupancy) | (along > span) | (np.abs(road.curvature[:, None]) * along > 1.5 * np.pi)
    paint = palette[(colour * len(palette)).astype(int)] * (0.85 + 0.25 * tone[..., None])
    still = np.zeros_like(x)
    colours = np.repeat(paint[:, :, None], 3, 2)
    return Bodies(np.where(absent, -1, model), x, y, heading, size, colours, still, still > 0, still)
