"""`falsifier monitor`: checks recorded logs against a spec."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from falsifier.errors import InputError

if TYPE_CHECKING:
    from falsifier.monitors import LogFormat, Rulebook

_WORST_FIRST = ("failed", "inconclusive", "passed")


def monitor_logs(
    formula: Annotated[str, typer.Argument(metavar="FORMULA", help="A formula, or a file that holds one or several.")],
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="CSV, TSV, JSON Lines, Parquet or NPZ files.")],
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The time column, if its name is unusual.")] = None,
    time_unit: Annotated[str | None, typer.Option(metavar="UNIT", help="Its unit: s, ms, us, ns or days.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark: '.' or ','.")] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="Of text logs.", show_default="UTF-8")] = "utf-8-sig",
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the worst log to a PNG, SVG or PDF.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check recorded logs against a temporal-logic spec. Exits with 1 unless all of them pass."""
    from falsifier import monitors

    rulebook = monitors.as_rulebook(monitors.read_spec(formula))
    log_format = monitors.LogFormat(time, time_unit, decimal, encoding)
    results = [_check_log(rulebook, log, log_format) for log in logs]
    worst = min(results, key=_get_severity)
    if plot is not None:
        monitors.plot(rulebook, monitors.read_log(worst["log"], rulebook.signals, log_format), plot)
    if as_json:
        from falsifier.runs.strict_json import to_json

        typer.echo(to_json({**_summarise_results(results), "logs": results}))
    else:
        for result in results:
            for rule in result["rules"]:
                name = f"{rule['name']}: " if len(result["rules"]) > 1 else ""
                typer.echo(f"{result['log']}: {name}{rule['explanation']}")
    if worst["outcome"] != "passed":
        raise typer.Exit(1)


def _check_log(rulebook: "Rulebook", log: Path, log_format: "LogFormat") -> dict[str, Any]:
    from falsifier.monitors import Spec, read_log

    trace = read_log(log, rulebook.signals, log_format)
    try:
        explanations = {name: rule.explain(trace) for name, rule in rulebook.rules.items() if isinstance(rule, Spec)}
    except InputError as error:
        raise InputError(f"{log}: {error}") from None
    except MemoryError:
        raise InputError(f"{log}: There is not enough memory to check it. Split it.") from None
    rules = [
        {
            "name": name,
            "outcome": each.outcome,
            "robustness": each.robustness,
            "predicate": each.predicate,
            "time": each.time,
            "values": dict(each.values),
            "read_once": list(each.read_once),
            "explanation": str(each),
        }
        for name, each in explanations.items()
    ]
    return {"log": str(log), **_summarise_results(rules), "samples": len(trace["time"]), "rules": rules}


def _get_severity(result: dict[str, Any]) -> tuple[int, float]:
    return _WORST_FIRST.index(result["outcome"]), result["robustness"]


def _summarise_results(results: list[dict[str, Any]]) -> dict[str, Any]:
    worst = min(results, key=_get_severity)
    return {"outcome": worst["outcome"], "robustness": worst["robustness"]}
