"""Sets of scenes that lie far apart under mu: for a given alpha (`Archive`), or for a given count (`farthest`)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from falsifier.errors import InputError
from falsifier.space import Choice, Circular, Colour, Integer, Real, Scenes, Space

_CHUNK_SIZE = 256  # scenes per distance matrix
_BLOCK_SIZE = 2048  # members per distance matrix, so that the matrix fits in the CPU cache
_ROUNDING_TOLERANCE = 1e-6  # per coordinate; exceeds the rounding error of the float32 lower bound


class Archive:
    """A set of scenes that are pairwise at least `alpha` apart.

    Args:
        space: Defines the metric, `space.distance`.
        alpha: The minimum distance between members.

    >>> space = Space(x=Real(0, 1))
    >>> archive, scenes = Archive(space, alpha=0.1), space.scenes([{"x": 0.2}, {"x": 0.25}, {"x": 0.7}])
    >>> archive.admits(scenes)
    [0, 2]
    """

    def __init__(self, space: Space, alpha: float) -> None:
        self.space, self.alpha = space, alpha
        self._blocks: list[tuple[Scenes, np.ndarray]] = []  # members, and their embeddings as columns
        self._min_distance = np.inf

    def __len__(self) -> int:
        return sum(members.count for members, _ in self._blocks)

    @property
    def min_distance(self) -> float | None:
        """The minimum distance between two members, or None with fewer than two members."""
        return float(self._min_distance) if len(self) > 1 else None

    def compute_nearest_distances(self, scenes: Scenes, within: float = np.inf) -> np.ndarray:
        """Return each scene's distance to the nearest member, shape (B,), capped at `within`. A low cap is faster."""
        return np.concatenate(
            [np.empty(0), *(self._scan_blocks(chunk, within, 0) for _, chunk in _split_chunks(scenes))]
        )

    def _scan_blocks(self, scenes: Scenes, within: float, stop_distance: float) -> np.ndarray:
        """Return nearest distances. The scan of a scene stops at any member closer than `stop_distance`."""
        min_distances, open_rows = np.full(scenes.count, float(within)), np.arange(scenes.count)
        embedded = _embed_scenes(self.space, scenes)
        # The product of a row and a member's column is their squared distance minus the row's squared norm.
        factors = np.column_stack([embedded, np.ones(scenes.count)]).astype(np.float32)
        offset = _ROUNDING_TOLERANCE * factors.shape[1] - np.square(embedded).sum(axis=1)
        for members, columns in reversed(self._blocks):  # recent members are the most likely neighbours
            bound, threshold = factors @ columns, np.square(min_distances[open_rows]) + offset
            close = np.flatnonzero(bound.min(axis=1) < threshold)
            if len(close):
                rows, candidates = open_rows[close], np.flatnonzero((bound[close] < threshold[close, None]).any(axis=0))
                exact = self.space.distance(scenes.take(rows), members.take(candidates))
                min_distances[rows] = np.minimum(min_distances[rows], exact.min(axis=1))
                unresolved = min_distances[open_rows] >= stop_distance
                open_rows, factors, offset = open_rows[unresolved], factors[unresolved], offset[unresolved]
        return min_distances

    def admits(self, scenes: Scenes) -> list[int]:
        """Select scenes greedily, in order, without modifying the archive.

        Args:
            scenes: B candidates.

        Returns:
            The indices of the candidates that are at least `alpha` from all members and from each other.
        """
        admitted: list[int] = []
        earlier = Archive(self.space, self.alpha)
        for start, chunk in _split_chunks(scenes):
            rows = np.arange(chunk.count)
            for archive in (self, earlier):
                rows = rows[archive._scan_blocks(chunk.take(rows), self.alpha, self.alpha) >= self.alpha]
            if len(rows):
                rows = rows[_select_greedily(self.space.distance(chunk.take(rows), chunk.take(rows)) >= self.alpha)]
                earlier.append_members(chunk.take(rows))
                admitted += (start + rows).tolist()
        return admitted

    def add(self, scenes: Scenes) -> None:
        """Add scenes and update `min_distance`. Distances are not checked against `alpha`.

        Args:
            scenes: The scenes that `admits` selected.
        """
        for _, chunk in _split_chunks(scenes):
            pair_distances = self.space.distance(chunk, chunk)[np.triu_indices(chunk.count, 1)]
            self._min_distance = self.compute_nearest_distances(
                chunk, pair_distances.min(initial=self._min_distance)
            ).min()
            self.append_members(chunk)

    def append_members(self, scenes: Scenes, max_count: float = np.inf) -> None:
        """Add `scenes` without updating `min_distance`. Above about `max_count` members, evict the oldest block."""
        if not scenes.count:
            return
        if self._blocks and self._blocks[-1][0].count < _BLOCK_SIZE:
            last, _ = self._blocks.pop()
            columns = {name: np.concatenate([last[name], scenes[name]]) for name in last}
            scenes = Scenes(columns, np.concatenate([last.seeds, scenes.seeds]))
        embedded = _embed_scenes(self.space, scenes)
        self._blocks.append((scenes, np.vstack([-2 * embedded.T, np.square(embedded).sum(axis=1)], dtype=np.float32)))
        if len(self._blocks) * _BLOCK_SIZE > max_count:
            del self._blocks[0]


def farthest(space: Space, scenes: Scenes, k: int) -> tuple[list[int], float | None]:
    """Select `k` scenes that approximately maximise the minimum pairwise distance.

    The exact problem is NP-hard. Farthest-first traversal reaches half of the optimum for any metric (Gonzalez, 1985).
    Local search then swaps members while that increases their distance to the rest, from several starting scenes.

    Args:
        space: Defines the metric, `space.distance`.
        scenes: B candidates.
        k: The number of scenes to select; capped at B.

    Returns:
        The sorted indices, and alpha, their minimum pairwise distance (None for fewer than two scenes).

    Raises:
        InputError: `k` is less than 1.
    """
    if k < 1:
        raise InputError(f"The number of scenes must be at least 1, got k={k}.")
    k = min(k, scenes.count)
    if k < 2:
        return list(range(k)), None
    starts = np.linspace(0, scenes.count - 1, np.clip(200_000 // (k * scenes.count), 1, min(16, scenes.count)))
    return max((_select_dispersed(space, scenes, k, int(start)) for start in starts), key=lambda result: result[1])


def _select_dispersed(space: Space, scenes: Scenes, k: int, first: int) -> tuple[list[int], float]:
    selected, distances = [], np.empty((k, scenes.count))

    def compute_distances(row: int) -> np.ndarray:
        row_distances = space.distance(scenes.take([row]), scenes)[0].copy()
        row_distances[row] = -1  # prevents selecting `row` twice, even among duplicates
        return row_distances

    nearest = np.where(np.arange(scenes.count) == first, np.inf, np.finfo(float).max)
    for slot in range(k):
        selected.append(int(nearest.argmax()))
        distances[slot] = compute_distances(selected[slot])
        nearest = np.minimum(nearest, distances[slot])

    def try_swap(slot: int) -> bool:
        others = np.delete(distances, slot, axis=0).min(axis=0)
        if others.max() <= others[selected[slot]]:
            return False
        selected[slot] = int(others.argmax())
        distances[slot] = compute_distances(selected[slot])
        return True

    def compute_gaps() -> np.ndarray:
        return np.where(np.eye(k, dtype=bool), np.inf, distances[:, selected]).min(axis=0)

    for _ in range(100):
        if not any(try_swap(slot) for slot in np.argsort(compute_gaps(), kind="stable")[:8]):
            break
    return sorted(selected), float(compute_gaps().min())


def compute_squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return squared Euclidean distances between the rows of `a` and `b`, by one matrix product (inexact)."""
    squared = (-2 * a) @ b.T
    squared += np.square(a).sum(axis=1)[:, None]
    squared += np.square(b).sum(axis=1)
    return squared


def _embed_scenes(space: Space, scenes: Scenes) -> np.ndarray:
    """Return points whose Euclidean distance is a lower bound on mu, so that a matrix product prunes most pairs.

    The bound is exact except for circular factors (chord instead of arc), and for custom factor types and a custom mu,
    which are omitted.
    """
    free = space.free if space.mu is None else {}
    total = sum(factor.weight for factor in free.values()) or 1
    parts = [np.zeros((scenes.count, 1))]
    for name, factor in free.items():
        values = scenes[name]
        if type(factor) is Circular:
            angle = 2 * np.pi * factor.encode(values)
            chunk = np.hstack([np.cos(angle), np.sin(angle)]) / np.pi
        elif type(factor) is Real or type(factor) is Integer:
            chunk = ((values - factor.low) / (factor.high - factor.low))[:, None]
        elif type(factor) is Choice and len(factor.options) <= 256:  # one column per option
            chunk = (values[:, None] == factor.to_array(factor.options)) / np.sqrt(2)
        elif type(factor) is Colour:
            chunk = values / np.sqrt(3)
        else:
            continue
        parts.append(chunk * np.sqrt(factor.weight / total))
    return np.hstack(parts)


def _split_chunks(scenes: Scenes) -> Iterator[tuple[int, Scenes]]:
    return ((start, scenes.take(slice(start, start + _CHUNK_SIZE))) for start in range(0, scenes.count, _CHUNK_SIZE))


def _select_greedily(is_separated: np.ndarray) -> np.ndarray:
    """Return the mask of rows that are separated from every earlier selected row, given an (N, N) Boolean matrix."""
    kept = np.ones(len(is_separated), bool)
    for row in range(len(is_separated)):
        if kept[row]:
            kept[row + 1 :] &= is_separated[row, row + 1 :] & is_separated[row + 1 :, row]
    return kept
