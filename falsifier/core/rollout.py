"""The rollout: environment, sensors, policy and environment again, for a whole batch of episodes in lockstep."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from falsifier.core.array_trees import take_rows
from falsifier.core.protocols import Callback, Environment, Policy, Sensor
from falsifier.core.system import Trace
from falsifier.monitors import Rulebook
from falsifier.space import Scenes


def run_rollout[State, Action, Memory](
    environment: Environment[State, Action],
    sensors: Mapping[str, Sensor[State]],
    policy: Policy[Memory, Action],
    scenes: Scenes,
    callbacks: Sequence[Callback[State, Memory]] = (),
) -> Trace:
    """Simulate a batch of scenes in lockstep. The rows of episodes that end are removed from the state and the memory.

    Args:
        environment: What is simulated. Its state is closed before this returns.
        sensors: The policy's inputs, by name.
        policy: The system under test.
        scenes: B scenes, with their seeds.
        callbacks: Observers of each step, which may end episodes early.

    Returns:
        `time` (T,) in seconds, `length` (B,), and each signal (B, T). `rejected` and `exception`, (B,) each, are
        present if the environment reports them.
    """
    time, rows = np.arange(environment.max_step_count + 1) * environment.step_seconds, np.arange(scenes.count)
    signals = defaultdict[str, np.ndarray](lambda: np.full((scenes.count, len(time)), np.nan))
    results: dict[str, Any] = {"time": time, "length": np.zeros(scenes.count, np.int64)}
    memory, state = policy.create_memory(scenes.seeds), environment.reset(scenes)
    try:
        for step, now in enumerate(time):
            sample, status = environment.compute_signals(state), environment.get_status(state)
            for name, values in sample.items():
                signals[name][rows, step] = values
            is_done = status.terminated | status.truncated | (step == len(time) - 1)
            for callback in callbacks:
                is_done |= callback.should_stop(rows, now, sample)
            if is_done.any():
                for callback in callbacks:
                    callback.handle_end(rows, state, is_done)
                for name, values in environment.end_episodes(state, is_done).items():
                    signals[name][rows[is_done]] = values[:, None]
                results["length"][rows[is_done]], status = step + 1, environment.get_status(state)
                for name, column in (("rejected", status.rejected), ("exception", status.error)):
                    if column is not None:
                        results.setdefault(name, np.empty(scenes.count, column.dtype))[rows[is_done]] = column[is_done]
                if is_done.all():
                    break
                rows, memory = rows[~is_done], take_rows(memory, ~is_done)
                state = environment.select_episodes(state, ~is_done)
            inputs = {name: sensor.capture_data(state) for name, sensor in sensors.items()} | {"time": now}
            action, memory = policy.compute_action(inputs, memory)
            for callback in callbacks:
                callback.handle_action(rows, state, memory)
            state = environment.step(state, action)
    finally:
        environment.close(state)
    return results | signals


def concatenate_traces(traces: Sequence[Trace]) -> Trace:
    """Join traces that have the same `time`. A signal that one of them lacks is NaN there."""
    if len(traces) == 1:
        return traces[0]
    combined = {"time": (time := traces[0]["time"])}
    for name in dict.fromkeys(name for trace in traces for name in trace if name != "time"):
        parts = [item[name] if name in item else np.full((len(item["length"]), len(time)), np.nan) for item in traces]
        combined[name] = np.concatenate(parts)
    return combined


class MonitorCallback(Callback[Any, Any]):
    """Ends each episode once its verdict is settled."""

    def __init__(self, rulebook: Rulebook, episode_count: int) -> None:
        self._monitor = rulebook.watch(episode_count)

    def should_stop(self, rows: np.ndarray, time: float, signals: Mapping[str, np.ndarray]) -> np.ndarray:
        return self._monitor.update(time, signals, rows)
