"""Sliding windows, in time linear in the samples whatever the window.

A window is a range of samples [first, stop), and both ends only move forward. It is kept as two parts that meet at a
pivot: for the older part, the result from each sample up to the pivot; for the newer part, one running result. When
the older part runs out, the pivot jumps to the window's end. So each sample is visited twice, with no branch that
depends on the data. This is the queue made of two stacks, and it works for any associative operation.

`first` and `stop` have one row if the episodes share their time, and a column for each sample to evaluate.
A window that looks ahead never reads a sample that it has passed, so its `result` may be its own input.
"""

import numpy as np

from falsifier.jit import jit_cached

RELATIVE_TOLERANCE = 1e-8
"""The tolerance of a window bound, as a fraction of it. It absorbs the rounding error of accumulated time steps."""


@jit_cached
def _compute_tolerance(now: float, bound: float, precision: float) -> float:
    return RELATIVE_TOLERANCE * bound + 2 * precision * (abs(now) + bound)


@jit_cached
def _select_min(a: float, b: float) -> float:
    return a if a < b else b


@jit_cached
def _select_max(a: float, b: float) -> float:
    return a if a > b else b


@jit_cached
def compute_windows(
    time: np.ndarray, length: np.ndarray, count: int, low: float, high: float, precision: float, future: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each of the first `count` samples, the range of those from `low` to `high` seconds after or before it."""
    first = np.zeros((len(time), count), np.int32)
    stop = np.zeros((len(time), count), np.int32)
    for row in range(len(time)):
        timestamps, size = time[row], length[row] if len(time) > 1 else time.shape[1]
        begin = end = 0
        for i in range(min(count, size)):
            now = timestamps[i]
            near, far = low - _compute_tolerance(now, low, precision), high + _compute_tolerance(now, high, precision)
            if future:
                begin = max(begin, i)
                while begin < size and timestamps[begin] - now < near:
                    begin += 1
                while end < size and timestamps[end] - now <= far:
                    end += 1
            else:
                while begin < i and now - timestamps[begin] > far:
                    begin += 1
                while end <= i and now - timestamps[end] >= near:
                    end += 1
            first[row, i], stop[row, i] = begin, end
    return first, stop


@jit_cached
def find_truncated_windows(
    time: np.ndarray, length: np.ndarray, count: int, bound: float, precision: float
) -> np.ndarray:
    """(B, count): whether the episode ends less than `bound` seconds after each sample."""
    result = np.zeros((len(length), count), np.bool_)
    for row in range(len(length)):
        timestamps, last = time[row if len(time) > 1 else 0], length[row] - 1
        for i in range(min(count - 1, last), -1, -1):
            if timestamps[last] - timestamps[i] >= bound - _compute_tolerance(timestamps[i], bound, precision):
                break
            result[row, i] = True
    return result


@jit_cached
def compute_running_extremum(
    values: np.ndarray, length: np.ndarray, sign: float, future: bool, result: np.ndarray
) -> None:
    """As `compute_window_extremum`, for the window from each sample to the end, or from the start to each sample."""
    for row in range(len(length)):
        x, out, size = values[row], result[row], length[row]
        running = np.inf
        for step in range(size):
            i = np.uint64(size - 1 - step if future else step)
            running = _select_min(running, sign * x[i])
            out[i] = sign * running


@jit_cached
def compute_window_extremum(
    values: np.ndarray, length: np.ndarray, first: np.ndarray, stop: np.ndarray, sign: float, result: np.ndarray
) -> None:
    """The minimum of each window if `sign` is 1, and the maximum if it is -1."""
    older = np.empty(values.shape[1])  # Counted back from the pivot, so only a window's worth is ever touched.
    for row in range(len(length)):
        x, out, size = values[row], result[row], length[row]
        begins, ends = first[row if len(first) > 1 else 0], stop[row if len(stop) > 1 else 0]
        pivot = reached = 0
        newer = np.inf
        for i in range(min(len(out), size)):
            begin, end = begins[i], min(ends[i], size)
            if begin >= end:
                out[i] = sign * np.inf
                continue
            if begin >= pivot:
                pivot = reached = end
                running = newer = np.inf
                for j in range(end - 1, begin - 1, -1):
                    running = _select_min(running, sign * x[j])
                    older[pivot - 1 - j] = running
            while reached < end:
                newer = _select_min(newer, sign * x[reached])
                reached += 1
            out[i] = sign * _select_min(older[pivot - 1 - begin], newer)


@jit_cached
def _merge_segments(early: tuple[float, float], late: tuple[float, float], future: bool) -> tuple[float, float]:
    """Merge two adjacent segments, each given as (minimum of the left operand, partial result)."""
    near, far = (early, late) if future else (late, early)
    return _select_min(near[0], far[0]), _select_max(near[1], _select_min(near[0], far[1]))


@jit_cached
def compute_until(
    left: np.ndarray,
    right: np.ndarray,
    length: np.ndarray,
    first: np.ndarray,
    stop: np.ndarray,
    future: bool,
    result: np.ndarray,
) -> None:
    """`left until right` from each window's first sample, or `left since right` from its last, within the window."""
    left_minima, partial_results = np.empty(left.shape[1]), np.empty(left.shape[1])
    identity = (np.inf, -np.inf)
    for row in range(len(length)):
        left_row, right_row, out, size = left[row], right[row], result[row], length[row]
        begins, ends = first[row if len(first) > 1 else 0], stop[row if len(stop) > 1 else 0]
        pivot = reached = 0
        newer = identity
        for i in range(min(len(out), size)):
            begin, end = begins[i], min(ends[i], size)
            if begin >= end:
                out[i] = -np.inf
                continue
            if begin >= pivot:
                pivot = reached = end
                running = newer = identity
                for j in range(end - 1, begin - 1, -1):
                    running = _merge_segments((left_row[j], right_row[j]), running, future)
                    left_minima[pivot - 1 - j], partial_results[pivot - 1 - j] = running
            while reached < end:
                newer = _merge_segments(newer, (left_row[reached], right_row[reached]), future)
                reached += 1
            out[i] = _merge_segments(
                (left_minima[pivot - 1 - begin], partial_results[pivot - 1 - begin]), newer, future
            )[1]
