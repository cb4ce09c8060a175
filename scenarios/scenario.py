"""A scenario: a space of scenes, a spec, and a way to build the system that plays them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from falsifier.core.system import System
from falsifier.errors import InputError
from falsifier.loop.system_config import Rig
from falsifier.space import Space


@dataclass(frozen=True)
class Scenario:
    """The subject of `falsifier run`. A scenario file assigns one to the name `scenario`.

    Args:
        space: The scenes to search.
        spec: An STL formula, a rulebook, or another value that `falsifier.monitors.as_rulebook` accepts.
        build: Returns the system under test for a `Rig`.
    """

    space: Space
    spec: Any  # anything that `falsifier.monitors.as_rulebook` takes
    build: Callable[[Rig], System]

    @staticmethod
    def of(system: System, space: Space, spec: Any) -> "Scenario":
        """Return the scenario of a system that has no replaceable parts, such as a simulator with no camera.

        Args:
            system: A function from B scenes to their trace.
            space: The scenes to search.
            spec: As for `Scenario`.

        Returns:
            A scenario whose `build` raises InputError if the rig sets any field but `device`.
        """

        def build_system(rig: Rig) -> System:
            for part, value in vars(rig).items():
                if part != "device" and value:
                    raise InputError(
                        f"This scenario brings its own system, so --{part.replace('_', '-')} cannot apply."
                    )
            return system

        return Scenario(space, spec, build_system)
