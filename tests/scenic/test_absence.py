"""The message for a Scenic program where Scenic is not installed. These tests run without Scenic."""

import sys
from types import SimpleNamespace

import pytest

from falsifier import scenarios
from falsifier.errors import InputError


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ((3, 15, 0), r"Python 3\.15.*python-fcl and scikit-image.*lead_car\.scenic.*with Python 3\.14"),
        ((3, 14, 2), "pip install scenic"),
    ],
)
def test_missing_scenic_names_the_cause_and_the_fix(examples, monkeypatch, version, message):
    monkeypatch.setitem(sys.modules, "scenic", None)
    interpreter = SimpleNamespace(**vars(sys) | {"version_info": version})
    monkeypatch.setattr("falsifier.scenarios.scenic.sys", interpreter)
    with pytest.raises(InputError, match=message):
        scenarios.load(str(examples / "lead_car.scenic"))
