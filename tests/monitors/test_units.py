"""Numbers with units, against signals in SI units and against logs that state another."""

import math
import re

import pytest

from falsifier.errors import InputError
from falsifier.monitors import as_rulebook, parse, read_log

SIGNAL_UNITS = {"speed": "m/s", "gap": "m", "steering": "rad", "brake": "1"}
FACTOR_UNITS = {"speed": "km/h", "gap": "[Metres]", "steering": "deg", "brake": "%", "fog": ""}


@pytest.mark.parametrize(
    ("quantity", "expected"),
    [
        ("72 km/h", 20),
        ("72kph", 20),
        ("10 mph", 16_093.44 / 3600),
        ("-4 m/s^2", -4),
        ("0.5 g", 4.903325),
        ("180 deg", math.pi),
        ("90°", math.pi / 2),
        ("25 %", 0.25),
        ("1_500 ms", 1.5),
        ("1e2cm", 1),
        ("min(2 min, 1 h)", 120),
        ("2 s * 36 km/h + 5 m", 25),
    ],
)
def test_quantity_is_converted_to_si(quantity, expected):
    assert parse(f"x < {quantity}").robustness({"time": [0], "x": [0]}) == pytest.approx(expected)


@pytest.mark.parametrize(
    "predicate",
    [
        "speed > 20 implies gap > 10",
        "abs(speed) < 60",
        "60 >= speed",
        "-speed > -60",
        "speed - 60 < 0",
        "speed < 2 * 30",
        "speed < 3.6",
        "speed / 2 < 30",
        "pow(speed, 2) < 400",
        "speed < other_speed + 5",
        "gap > 2 * max(speed, 30)",
        "(speed - 5) * 3.6 < 60",
        "speed + 5 < 60 km/h",
        "abs(steering) < 10",
        "brake > 50",
    ],
)
def test_bare_number_beside_signal_with_two_units_is_refused(predicate):
    with pytest.raises(InputError, match=r"is ambiguous.*Give the number a unit"):
        as_rulebook(f"always ({predicate})").check_units(SIGNAL_UNITS, FACTOR_UNITS)
    as_rulebook(f"always ({predicate})").check_units(SIGNAL_UNITS, {"speed": "m/s"})
    as_rulebook(f"always ({predicate})", is_stored=True).check_units(SIGNAL_UNITS, FACTOR_UNITS)


def test_ambiguity_is_found_through_definitions():
    rulebook = as_rulebook("const limit = 60; v = abs(speed); always (v < limit)")
    with pytest.raises(InputError, match="'60 km/h' or '60 m/s'"):
        rulebook.check_units(SIGNAL_UNITS, FACTOR_UNITS)


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        ("speed < 90 km/h", 5),
        ("abs(speed) < 21 m/s", 1),
        ("speed * 3.6 < 60", -12),
        ("abs(speed) * 18 / 5 < 60", -12),
        ("speed < 90 / 3.6", 5),
        ("speed > 0", 20),
        ("gap > 10", 40),
        ("gap > 1.5 * speed + 2", 18),
        ("gap > 1.5 s * speed + 2 m", 18),
        ("gap / speed > 2", 0.5),
        ("gap > speed * speed / (2 * 5)", 10),
    ],
)
def test_unambiguous_number_is_accepted(predicate, expected):
    rulebook = as_rulebook(f"always ({predicate})")
    rulebook.check_units(SIGNAL_UNITS, FACTOR_UNITS)
    assert rulebook.check({"time": [0], "speed": [20], "gap": [50]}).robustness.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predicate", "cause"),
    [
        ("gap < 60 km/h", "different dimensions: m and m/s"),
        ("gap / speed > 2 m", "different dimensions: s and m"),
        ("speed * 3.6 < 60 km/h", "converts twice"),
    ],
)
def test_wrong_unit_is_refused(predicate, cause):
    with pytest.raises(InputError, match=cause):
        as_rulebook(f"always ({predicate})").check_units(SIGNAL_UNITS, {})


def test_signal_unit_must_be_si():
    with pytest.raises(InputError, match="Unknown SI unit 'km/h'"):
        as_rulebook("always speed < 60 km/h").check_units({"speed": "km/h"}, {})


def explain_log(tmp_path, header, text):
    path, spec = tmp_path / "log.csv", parse(text)
    path.write_text(f"{header}\n0,36\n1,54\n")
    return spec.explain(read_log(path, spec.signals))


@pytest.mark.parametrize(
    ("header", "text", "outcome", "robustness"),
    [
        ("time,Speed (km/h)", "always speed < 72 km/h", "passed", 5),
        ("time,Speed (km/h)", "always speed <= 54 km/h", "passed", 0),
        ("time,Speed (km/h)", "always (speed > 0 implies speed > 12 m/s)", "failed", -2),
        ("time,Speed (km/h)", "always speed < 72", "passed", 18),
        ("time,speed\ns,km/h", "always speed < 72 km/h", "passed", 5),
        ("time,speed_kmh", "always speed_kmh < 72 km/h", "passed", 5),
        ("time,speed", "always speed < 72 km/h", "failed", -34),
    ],
)
def test_log_column_is_converted_for_numbers_with_units(tmp_path, header, text, outcome, robustness):
    explanation = explain_log(tmp_path, header, text)
    assert (explanation.outcome, explanation.robustness) == (outcome, pytest.approx(robustness))


@pytest.mark.parametrize(
    ("header", "text", "cause"),
    [
        ("time,speed (knots)", "always speed < 72 km/h", "'knots', which cannot be converted"),
        ("time,speed (m)", "always speed < 72 km/h", "different dimensions"),
        ("time,speed (km/h)", "always (speed > 40 implies speed < 72 km/h)", "numbers of 'speed > 40'"),
        ("time,speed (km/h)", "always speed / 3.6 < 20 m/s", "converts twice"),
    ],
)
def test_log_unit_that_does_not_fit_is_refused(tmp_path, header, text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        explain_log(tmp_path, header, text)
