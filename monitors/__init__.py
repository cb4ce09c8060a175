"""Signal temporal logic: robustness, verdicts, explanations and rulebooks. docs/specs.md is the manual."""

from falsifier.monitors.explain import Explanation
from falsifier.monitors.logs import LogFormat, read_log
from falsifier.monitors.online_monitor import OnlineMonitor
from falsifier.monitors.plot import plot
from falsifier.monitors.rulebook import Rulebook, SpecLike, Verdicts, as_rulebook
from falsifier.monitors.spec import Spec, parse, read_spec

__all__ = [
    "Explanation",
    "LogFormat",
    "OnlineMonitor",
    "Rulebook",
    "Spec",
    "SpecLike",
    "Verdicts",
    "as_rulebook",
    "parse",
    "plot",
    "read_log",
    "read_spec",
]
