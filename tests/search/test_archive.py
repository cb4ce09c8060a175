from itertools import combinations

import numpy as np
import pytest

from falsifier.errors import InputError
from falsifier.search import Archive, farthest
from falsifier.space import Choice, Circular, Colour, Integer, Real, Space

MIXED = Space(
    speed=Real(8, 20, weight=3), lanes=Integer(1, 3), body=Choice("van", 2), sun=Circular(0, 360), paint=Colour()
)
LINE = Space(x=Real(0, 1))


def compute_speed_distance(a, b):
    return np.abs(np.subtract.outer(a["speed"], b["speed"]))


@pytest.mark.parametrize(
    ("space", "alpha"),
    [(MIXED, 0.15), (MIXED, 0.0), (MIXED.set(speed=9), 0.1), (MIXED.measured_by(compute_speed_distance), 0.01)],
)
def test_archive_matches_naive_greedy_selection(space, alpha):
    scenes = space.sample(2600, np.random.default_rng(0))
    distances, expected = space.distance(scenes, scenes), []
    for row in range(scenes.count):
        if (distances[row, expected] >= alpha).all():
            expected.append(row)

    archive, admitted = Archive(space, alpha), []
    for start, stop in [(0, 1), (1, 700), (700, 700), (700, 2600)]:
        batch = scenes.take(slice(start, stop))
        rows = archive.admits(batch)
        archive.add(batch.take(rows))
        admitted += [start + row for row in rows]

    assert admitted == expected
    assert archive.min_distance == distances[np.ix_(expected, expected)][np.triu_indices(len(expected), 1)].min()


def test_admits_does_not_modify_archive():
    archive, scenes = Archive(LINE, 0.25), LINE.scenes([{"x": 0.5}, {"x": 0.6}, {"x": 0.75}])
    assert archive.admits(scenes) == archive.admits(scenes) == [0, 2]
    archive.add(scenes.take([0]))
    assert (len(archive), archive.min_distance, archive.admits(scenes)) == (1, None, [2])


@pytest.mark.parametrize("seed", range(5))
def test_farthest_approximates_optimal_set(seed):
    scenes = MIXED.sample(14, np.random.default_rng(seed))
    distances = MIXED.distance(scenes, scenes)

    def compute_alpha(rows):
        return min(distances[pair] for pair in combinations(rows, 2))

    rows, alpha = farthest(MIXED, scenes, 4)
    assert len(set(rows)) == 4
    assert alpha == compute_alpha(rows) >= 0.95 * max(map(compute_alpha, combinations(range(14), 4)))


def test_farthest_handles_few_or_duplicate_scenes():
    copies = LINE.scenes([{"x": 0.5}] * 3)
    assert farthest(LINE, copies, 5) == ([0, 1, 2], 0.0)
    assert farthest(LINE, copies, 1) == ([0], None)
    assert farthest(LINE, copies.take([]), 2) == ([], None)
    with pytest.raises(InputError, match="at least 1"):
        farthest(LINE, copies, 0)


def test_bounded_archive_evicts_oldest_members():
    archive, scenes = Archive(LINE, 1e-6), LINE.decode(np.linspace(0, 1, 20_000)[:, None])
    for start in range(0, scenes.count, 500):
        archive.append_members(scenes.take(slice(start, start + 500)), max_count=7000)
    assert 4000 < len(archive) < 9000
    assert archive.admits(scenes.take([0, 10_000, 16_000, 19_999])) == [0, 1]
