"""What the search benchmarks share: how a run is scored, and how scores are shown."""

from collections.abc import Sequence

import numpy as np
from search_peers import PEERS

from falsifier import Result, Scenes, Space, falsify
from falsifier.runs.episodes import UNAVOIDABLE
from falsifier.search import Archive

VERIFAI = [name for name in PEERS if name.startswith("verifai")]


def run_search(system, space: Space, spec, sampler: str, **settings) -> Result:
    """A run with one of our strategies, or with a peer's."""
    return falsify(system, space, spec, search=PEERS.get(sampler, sampler), **settings)


def get_avoidable_scenes(result: Result) -> Scenes:
    return result.scenes(
        [counterexample for counterexample in result.counterexamples if counterexample.blame != UNAVOIDABLE]
    )


def compute_coverage(space: Space, reference: Scenes, failures: Scenes) -> float:
    """The mean distance from a reference failure to the nearest one found; 1, the greatest, if none was found."""
    archive = Archive(space, 0)
    archive.add(failures)
    return float(archive.compute_nearest_distances(reference, within=1).mean())


def format_mean_and_range(values: Sequence[float], digits: int = 0) -> str:
    """The mean, and the range."""
    return f"{np.mean(values):.{digits}f} ({np.min(values):.{digits}f}-{np.max(values):.{digits}f})"


def print_row(*cells: object, header: bool = False) -> None:
    """One line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|---" * len(cells) + "|") * header, flush=True)
