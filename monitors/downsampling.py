"""Downsamples long traces for plotting."""

from collections.abc import Iterable

import numpy as np


def select_extreme_indices(signals: Iterable[np.ndarray], sample_count: int, segment_count: int) -> list[int]:
    """Return the indices of both ends and of each signal's extrema per segment, which preserves brief violations.

    >>> select_extreme_indices([np.array([5, 5, 0, 5, 9, 5, 5])], 7, 1)
    [0, 2, 4, 6]
    """
    indices = {0, sample_count - 1}
    for values in signals:
        start = 0
        for segment in np.array_split(values, min(segment_count, sample_count)):
            indices |= {start + int(segment.argmin()), start + int(segment.argmax())}
            start += len(segment)
    return sorted(indices)
