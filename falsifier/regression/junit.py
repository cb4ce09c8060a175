"""A suite's result as JUnit XML, which CI services display."""

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from falsifier.files import check_replaceable, sanitize_xml_text, write_atomically
from falsifier.regression.suite_runner import CaseResult, SuiteResult


def check_junit_path(path: Path) -> None:
    check_replaceable(path, "a JUnit file", b"<testsuite")


def write_junit(result: SuiteResult, path: str | Path) -> None:
    """A case that gives no verdict is an error, and a known failure is skipped. An earlier JUnit file is replaced."""
    tags, name = [_get_element_tag(case_result) for case_result in result.cases], result.suite.name
    totals = {
        "tests": str(len(tags)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
        "time": f"{result.seconds:.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, name=name, skipped=str(tags.count("skipped")))
    for case_result, tag in zip(result.cases, tags, strict=True):
        case = SubElement(suite, "testcase", classname=name, name=case_result.case.name)
        case.set("time", f"{result.seconds / len(tags):.3f}")  # the cases run in batches
        if tag:
            message = (
                case_result.known_failure_message
                if case_result.is_expected_failure
                else case_result.explanation.strip().partition("\n")[0]
            )
            SubElement(case, tag, message=message).text = case_result.explanation
        elif case_result.now_passes:
            SubElement(case, "system-out").text = "This known failure now passes."
    _write_xml(root, Path(path))


def write_junit_error(suite: Path, message: str, path: Path) -> None:
    """Report as one error that `suite` could not be checked, so that no earlier result stays in `path`."""
    totals = {"tests": "1", "failures": "0", "errors": "1"}
    root = Element("testsuites", totals)
    element = SubElement(root, "testsuite", totals, name=suite.name)
    case = SubElement(element, "testcase", classname=suite.name, name=suite.name)
    SubElement(case, "error", message=message.partition("\n")[0]).text = message
    _write_xml(root, path)


def _write_xml(root: Element, path: Path) -> None:
    check_junit_path(path)
    indent(root)
    text = sanitize_xml_text(tostring(root, encoding="unicode"))
    write_atomically(path, f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode())


def _get_element_tag(result: CaseResult) -> str | None:
    return (
        "skipped" if result.is_expected_failure else {"passed": None, "failed": "failure"}.get(result.outcome, "error")
    )
