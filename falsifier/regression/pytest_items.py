"""Collects a suite file as one pytest item per case. The first item to run evaluates all selected cases."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from falsifier.errors import FalsifierError
from falsifier.loop.system_config import parse_key_value_options, parse_rig_options
from falsifier.regression.cases import Case
from falsifier.regression.suite_runner import CaseResult, check_suite, read_cases


class ExpectedFailureError(AssertionError):
    """A known failure failed. This is the only exception that its `xfail` marker accepts."""


class SuiteFile(pytest.File):
    def collect(self) -> Iterator[CaseItem]:
        try:
            cases = read_cases(self.path)
        except FalsifierError as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            item = CaseItem.from_parent(self, name=case.name, case=case)
            if case.known_failure:
                reason = case.known_failure if isinstance(case.known_failure, str) else "known failure"
                item.add_marker(pytest.mark.xfail(reason=reason, raises=ExpectedFailureError, strict=False))
            yield item

    @cached_property
    def results(self) -> dict[str, CaseResult] | FalsifierError:
        """The results of the selected cases by name, or the error that prevented the check. Both are cached."""

        def get_option(name: str) -> Any:
            return self.config.getoption(f"falsifier_{name}")

        parts = ("detector", "detector_option", "controller", "physics", "renderer", "device", "camera")
        try:
            checked = check_suite(
                self.path,
                cases=[item.case for item in self.session.items if isinstance(item, CaseItem) and item.suite is self],
                neighbours=get_option("neighbours") or 0,
                seed=get_option("seed") or 0,
                settings=parse_key_value_options("--set", get_option("set")),
                **parse_rig_options(*map(get_option, parts)),
            )
        except FalsifierError as error:
            return error
        return {result.case.name: result for result in checked.cases}


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, parent: SuiteFile, **node: Any) -> None:
        super().__init__(parent=parent, **node)
        self.case, self.suite = case, parent

    def runtest(self) -> None:
        results = self.suite.results
        if isinstance(results, FalsifierError):
            raise results
        result = results[self.case.name]
        if not result.ok:
            raise FalsifierError(result.explanation)
        if result.is_expected_failure:
            raise ExpectedFailureError(result.explanation)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, ExpectedFailureError | FalsifierError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
