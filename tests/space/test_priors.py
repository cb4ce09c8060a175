import numpy as np
import pytest
from scipy import stats

from falsifier import Choice, Circular, Colour, InputError, Integer, Real, Space


def compute_values(factor, setting=None, count=4000):
    """The factor's values at `count` evenly spaced probabilities."""
    space = Space(x=factor) if setting is None else Space(x=factor).set(x=setting)
    return space.decode(space.apply_prior((np.arange(count)[:, None] + 0.5) / count))["x"]


@pytest.mark.parametrize(
    ("low", "high", "prior", "setting"),
    [
        (0, 360, stats.norm(0, 20), None),
        (0, 360, stats.norm(-1090, 200), None),
        (-180, 180, stats.norm(180, 30), None),
        (0, 24, stats.uniform(22, 8), None),
        (0, 360, stats.cauchy(0, 30), None),
        (0, 360, stats.norm(0, 20), (300, 360)),
        (0, 360, stats.norm(0, 40), (20, 350)),
    ],
)
def test_circular_prior_matches_samples_modulo_the_period(low, high, prior, setting):
    expected = low + (prior.rvs(200_000, random_state=0) - low) % (high - low)
    if setting:
        expected = expected[(expected >= setting[0]) & (expected <= setting[1])]
    assert stats.ks_2samp(compute_values(Circular(low, high, prior=prior), setting), expected).statistic < 0.006


def test_von_mises_prior_is_wrapped():
    values = compute_values(Circular(0, 2 * np.pi, prior=stats.vonmises(4)), count=100)
    assert (values > np.pi).mean() == 0.5
    assert np.cos(values).mean() == pytest.approx(0.8635, abs=0.005)  # I1(4) / I0(4)


def test_point_mass_at_the_ends_of_a_circle_counts_once():
    values = compute_values(Circular(0, 24, prior=stats.randint(0, 48)), count=4800)
    assert np.bincount(np.rint(values).astype(int)).tolist() == [200] * 24


@pytest.mark.parametrize(("low", "high"), [(8, 9), (-9, -8), (20, 30), (-1, 3)])
def test_prior_is_truncated_exactly_in_either_tail(low, high):
    expected = stats.truncnorm(low, high).ppf((np.arange(100) + 0.5) / 100)
    assert compute_values(Real(low, high, prior=stats.norm()), count=100) == pytest.approx(expected)


def test_point_mass_at_the_low_end_is_kept():
    assert compute_values(Real(0, 1, prior=stats.bernoulli(0.25))).mean() == pytest.approx(0.25)


def test_discrete_prior_is_truncated_in_its_upper_tail():
    masses = stats.poisson(2).pmf([4, 5, 6])
    shares = np.bincount(compute_values(Integer(4, 6, prior=stats.poisson(2))))[4:] / 4000
    assert shares == pytest.approx(masses / masses.sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("prior", "message"),
    [(stats.uniform(5, 1), "no probability"), (stats.norm(0, -1), "no probability"), (stats.beta, "TypeError")],
)
def test_unusable_prior_names_its_factor(prior, message):
    with pytest.raises(InputError, match=f"Factor 'x': .*{message}"):
        compute_values(Real(0, 1, prior=prior))


@pytest.mark.parametrize("prior", [{1: 9, 2: 1}, {9, 1}, (1, np.inf), (1, np.nan), ("9", "1"), stats.bernoulli(0.5)])
def test_choice_rejects_invalid_prior(prior):
    with pytest.raises(InputError, match="one frequency"):
        Choice(1, 2, prior=prior)


def test_colour_rejects_invalid_prior():
    with pytest.raises(InputError, match="cdf"):
        Colour(prior="red")
