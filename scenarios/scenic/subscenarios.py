"""Statements of modular scenarios that Scenic's own step does not report or gets wrong. Uses its private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scenic.core.dynamics.scenarios import DynamicScenario
from scenic.core.requirements import DynamicRequirement, RequirementType
from scenic.syntax import veneer

from falsifier.errors import InputError
from falsifier.scenarios.driving.environment import check_seconds
from falsifier.scenarios.scenic.patching import override_attributes


@contextmanager
def extend_scenario_classes() -> Iterator[None]:
    """Override two methods in each scenario class that is defined within the block, and leave Scenic's own class."""
    register_class = veneer.registerDynamicScenarioClass

    def register_extended_class(scenario_class: Any) -> None:
        scenario_class._addDynamicRequirement = _add_dynamic_statement
        scenario_class._invokeSubBehavior = _invoke_subscenarios
        register_class(scenario_class)

    with override_attributes(veneer, registerDynamicScenarioClass=register_extended_class):
        yield


def has_running_timer(simulation: Any) -> bool:
    """Return whether a `terminate after`, or a compose block's `do ... for` or `wait for`, is counting down.

    Raises:
        InputError: The outermost `terminate after` is longer than an episode may be.
    """
    for scenario in veneer.runningScenarios:
        if scenario._timeLimitInSteps is not None:
            check_seconds(round(scenario._timeLimitInSteps * simulation.timestep, 6), 0)
            return True
    return simulation.last_timed_step == simulation.currentTime


def is_termination_requested(top_scenario: Any) -> bool:
    """Return whether the `terminate simulation when` of any running sub-scenario holds."""
    subscenarios = [scenario for scenario in veneer.runningScenarios if scenario is not top_scenario]
    return any(condition.evaluate() for each in subscenarios for condition in each._terminateSimulationConditions)


def _add_dynamic_statement(scenario: Any, kind: RequirementType, expression: Any, line: int, name: str) -> None:
    """Scenic 3.1.1 treats a sub-scenario's `terminate when` or `record` as a `require`, which rejects the episode."""
    if kind is RequirementType.require:
        DynamicScenario._addDynamicRequirement(scenario, kind, expression, line, name)
    elif kind is RequirementType.terminateWhen:
        scenario._terminationConditions.append(DynamicRequirement(kind, expression, line, name).toMonitor())
    elif kind is RequirementType.terminateSimulationWhen:
        scenario._terminateSimulationConditions.append(DynamicRequirement(kind, expression, line, name).toMonitor())
    else:
        raise InputError(
            f"`{kind.value}` on line {line} is inside the sub-scenario {type(scenario).__name__}, where Scenic 3.1.1 "
            "records nothing. Move it to the setup block of the top-level scenario."
        )


def _invoke_subscenarios(
    scenario: Any, agent: Any, subscenarios: Any, modifier: Any = None, schedule: str | None = None
) -> Iterator[Any]:
    simulation = veneer.currentSimulation
    for action in DynamicScenario._invokeSubBehavior(scenario, agent, subscenarios, modifier, schedule):
        if modifier and modifier.name == "for":
            simulation.last_timed_step = simulation.currentTime
        yield action
