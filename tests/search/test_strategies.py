"""What every strategy owes a run, and what each adaptive one must manage on an easy problem."""

import subprocess
import sys

import numpy as np
import pytest

from falsifier.errors import InputError
from falsifier.search import STRATEGIES, Feedback, Task, make_strategy
from falsifier.space import Choice, Circular, Colour, Integer, Real, Space

pytestmark = pytest.mark.filterwarnings("error")

MIXED = Space(
    a=Real(0, 1), b=Real(0, 1), n=Integer(1, 4), kind=Choice("x", "y", "z"), sun=Circular(0, 1), paint=Colour()
)
ADAPTIVE = sorted(STRATEGIES.keys() - {"random", "sobol", "halton", "grid"})


def compute_bowl_robustness(unit):
    return np.hypot(unit[:, 0] - 0.7, unit[:, 1] - 0.3) - 0.08


def run_strategy(name, space, robustness, budget, seed=0, limit=256):
    strategy = make_strategy(name, Task(space, np.random.default_rng(seed), 0.1, budget))
    evaluated = np.empty((0, space.dims))
    while len(evaluated) < budget and len(unit := strategy.ask(room := min(limit, budget - len(evaluated)))):
        assert len(unit) <= room
        assert ((unit >= 0) & (unit <= 1)).all()
        values = robustness(unit)[:, None]
        strategy.tell(Feedback(unit, values, values < 0))
        evaluated = np.vstack([evaluated, unit])
    return evaluated


def get_budget(name, default):
    return 28 if name == "bayes" else default


@pytest.mark.parametrize("name", STRATEGIES)
def test_points_are_independent_of_ask_limit(name):
    budget = get_budget(name, 200)
    first = run_strategy(name, MIXED, compute_bowl_robustness, budget)
    assert len(first) == budget
    assert np.array_equal(first, run_strategy(name, MIXED, compute_bowl_robustness, budget, limit=5))
    assert name == "grid" or not np.array_equal(
        first, run_strategy(name, MIXED, compute_bowl_robustness, budget, seed=1)
    )


DEGENERATE_ROBUSTNESS = {
    "flat": lambda unit: np.ones(len(unit)),
    "always fails": lambda unit: -np.ones(len(unit)),
    "never of use": lambda unit: np.full(len(unit), np.nan),
    "infinite": lambda unit: np.where(unit[:, 0] > 0.8, -np.inf, np.inf),
    "everything": lambda unit: np.choose((unit[:, 0] * 4.99).astype(int), [np.nan, np.inf, 1e300, unit[:, -1], -1e300]),
}


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize("robustness", DEGENERATE_ROBUSTNESS)
def test_strategy_tolerates_degenerate_robustness(name, robustness):
    budget = get_budget(name, 200)
    assert len(run_strategy(name, MIXED, DEGENERATE_ROBUSTNESS[robustness], budget)) == budget


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("factor", [Real(0, 1), Choice("x", "y"), Integer(0, 10**9), Circular(0, 1)])
def test_strategy_supports_single_factor(name, factor):
    evaluated = run_strategy(name, Space(only=factor), lambda unit: 0.6 - unit[:, 0], get_budget(name, 100))
    assert (evaluated > 0.6).any()


@pytest.mark.parametrize("name", [*ADAPTIVE, "grid"])
def test_strategy_rarely_proposes_inadmissible_points(name):
    space = MIXED.where(lambda scenes: scenes["a"] > scenes["b"] + 0.3)
    assert (
        space.is_admissible(
            space.decode(run_strategy(name, space, compute_bowl_robustness, get_budget(name, 300)))
        ).mean()
        > 0.95
    )


@pytest.mark.parametrize("name", ADAPTIVE)
def test_adaptive_strategy_triples_random_failure_rate(name):
    space = Space(**dict.fromkeys("abcdefgh", Real(0, 1)))
    evaluated = run_strategy(name, space, compute_bowl_robustness, 48 if name == "bayes" else 1000)
    assert (compute_bowl_robustness(evaluated) < 0).mean() > 3 * np.pi * 0.08**2


def test_grid_enumerates_discrete_space_once():
    space = Space(n=Integer(1, 7), kind=Choice("x", "y", "z"))
    scenes = space.plain(space.decode(run_strategy("grid", space, compute_bowl_robustness, 100)))
    assert len(scenes) == len({tuple(scene.values()) for scene in scenes}) == 21


def test_grid_refines_and_varies_every_factor():
    plane = run_strategy("grid", Space(a=Real(0, 1), b=Real(0, 1)), compute_bowl_robustness, 25)
    assert {tuple(point) for point in plane} == {(a / 4, b / 4) for a in range(5) for b in range(5)}
    huge = run_strategy("grid", Space(**{f"x{index}": Real(0, 1) for index in range(80)}), compute_bowl_robustness, 200)
    assert (np.abs(huge.mean(axis=0) - 0.5) < 0.3).mean() > 0.9


def test_custom_strategy_loads_from_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from falsifier.search import in_rounds\n"
        "@in_rounds\n"
        "def halving(task):\n"
        "    feedback = yield task.rng.random((3, task.space.dims))\n"
        "    yield feedback.unit / 2\n"
    )
    evaluated = run_strategy(f"{tmp_path}/mine.py:halving", MIXED, compute_bowl_robustness, 100, limit=2)
    assert np.array_equal(evaluated[3:], evaluated[:3] / 2)


@pytest.mark.parametrize(("search", "message"), [("sobel", "Did you mean 'sobol'"), ("math:pi", "`ask` and `tell`")])
def test_invalid_search_raises_input_error(search, message):
    with pytest.raises(InputError, match=message):
        make_strategy(search, Task(MIXED, np.random.default_rng(0), 0.1))


def test_package_import_loads_no_optimiser():
    code = "import sys, falsifier.search; print({'skopt', 'sklearn', 'cmaes', 'numba'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
