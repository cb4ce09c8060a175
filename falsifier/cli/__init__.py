"""The command line. Each command imports what it needs when it runs, so that `--help` and `list` answer at once."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from falsifier.cli.attack import attack
from falsifier.cli.compare import compare_runs
from falsifier.cli.export import export_run
from falsifier.cli.harden import harden_model
from falsifier.cli.library import list_scenarios
from falsifier.cli.monitor import monitor_logs
from falsifier.cli.new import create_scenario_file
from falsifier.cli.render import render_frames
from falsifier.cli.replay import replay_episode
from falsifier.cli.report import create_report
from falsifier.cli.risk import report_risk
from falsifier.cli.run import run_scenario
from falsifier.cli.show import show_run
from falsifier.cli.shrink import shrink_episode
from falsifier.cli.suite import suite
from falsifier.cli.train import train
from falsifier.cli.verify import verify_network
from falsifier.errors import FalsifierError


class _ErrorHandlingGroup(TyperGroup):
    """Turns our errors into one message and an exit status."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except FalsifierError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(error.exit_status) from None


app = typer.Typer(
    cls=_ErrorHandlingGroup,
    help="Finds the scenes in which a perception model makes a closed-loop system break its specification.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"falsifier {version('falsifier')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


app.command("list")(list_scenarios)
app.command("new")(create_scenario_file)
app.command("run")(run_scenario)
app.command("show")(show_run)
app.command("report")(create_report)
app.command("compare")(compare_runs)
app.command("replay")(replay_episode)
app.command("shrink")(shrink_episode)
app.command("risk")(report_risk)
app.command("render")(render_frames)
app.command("export")(export_run)
app.add_typer(suite, name="suite")
app.command("train")(train)
app.command("harden")(harden_model)
app.command("monitor")(monitor_logs)
app.command("attack")(attack)
app.command("verify")(verify_network)


def main() -> None:
    app(prog_name="falsifier")
