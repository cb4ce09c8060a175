"""The before-and-after report."""

from pathlib import Path

from falsifier.analysis.formatting import format_command, format_count
from falsifier.hardening.results import Hardening
from falsifier.report.templates import render_template
from falsifier.run_config import Setup


def render_page(hardening: Hardening, setup: Setup) -> str:
    title = str(setup.scenario) if isinstance(setup.scenario, str | Path) else "Scenario"
    max_rate = max(result.failures.high for result in hardening.rounds)
    return render_template(
        "falsifier.hardening",
        "hardening.html",
        title=title,
        it=hardening,
        widest=max_rate,
        command=format_command,
        counted=format_count,
    )
