"""`falsifier risk`: the probability of failure."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from falsifier.cli import options

if TYPE_CHECKING:
    from falsifier.analysis.probability import Risk

RARE_PROBABILITY = 0.01


@options.add_rig_options
def report_risk(
    scenario: options.Scenario,
    budget: Annotated[int | None, Option(metavar="N", help="The most episodes: 2000, or 10000 for subset.")] = None,
    seed: options.Seed = 0,
    method: Annotated[
        str,
        Option(
            metavar="NAME", help="plain (the default), or subset, which assumes that robustness leads to each failure."
        ),
    ] = "plain",
    spec: options.Spec = None,
    settings: options.Set = None,
    *,
    rig: options.RigParts,
    workers: options.Workers = None,
    ray: options.Ray = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Estimate the probability of failure under a scenario's priors."""
    from falsifier.analysis import probability
    from falsifier.cli.output import print_json, reserve_stdout, show_progress
    from falsifier.loop.system_config import Rig
    from falsifier.run_config import Setup

    risk_options = probability.RiskOptions.from_arguments(budget, seed, method)
    episode_count = risk_options.budget
    setup = Setup(scenario, options.parse_key_value_options("--set", settings), spec, Rig(**rig))
    with (
        reserve_stdout(as_json),
        show_progress("Sampling") as advance,
        setup.spread(workers=workers, ray=ray, timeout=timeout, episodes=episode_count) as subject,
    ):
        estimate = probability.estimate_risk(
            subject, risk_options, lambda done: advance(done / episode_count, f"{done:,} episodes")
        )
    if as_json:
        print_json(vars(estimate))
    else:
        typer.echo("\n".join(_format_lines(estimate)))
        if method == "plain" and estimate.high < RARE_PROBABILITY and estimate.high > 3 * estimate.low:
            typer.echo("To resolve a smaller probability, raise --budget, or see --method subset.")


def _format_lines(estimate: Risk) -> Iterator[str]:
    if estimate.probability:
        interval = f"{estimate.low:.3g} to {estimate.high:.3g}"
        yield f"Probability of failure: {estimate.probability:.3g} (95% interval {interval})."
    else:
        yield f"No failure was seen. Its probability is below {estimate.high:.3g}, the upper end of a 95% interval."
    method = "plain sampling" if estimate.levels == 1 else f"subset simulation in {estimate.levels} levels"
    yield f"From {estimate.episodes:,} episodes, by {method}. Factors with no prior are uniform."
    if estimate.errors or estimate.inconclusive:
        yield (
            f"Errors: {estimate.errors:,}. Inconclusive: {estimate.inconclusive:,}. Their probability is about "
            f"{estimate.undecided:.3g}, and the upper end counts them as failures."
        )
    if estimate.levels > 1 and estimate.high != estimate.plain_high:
        yield (
            "This interval assumes that the least robust scenes lead to every failure, which was not checked. "
            f"Without that assumption, the upper end is {estimate.plain_high:.3g}."
        )
