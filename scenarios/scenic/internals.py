"""Compiles, samples and steps programs through Scenic's private names, which is why its version is pinned."""

from __future__ import annotations

import copy
import inspect
import io
import itertools
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import scenic
from scenic.core import dynamics
from scenic.core.distributions import RejectionException, Samplable, needsSampling
from scenic.core.dynamics.actions import _EndScenarioAction, _EndSimulationAction
from scenic.core.dynamics.behaviors import Behavior
from scenic.core.dynamics.guards import GuardViolation
from scenic.core.dynamics.scenarios import DynamicScenario
from scenic.core.dynamics.utils import RejectSimulationException
from scenic.core.errors import InvalidScenarioError
from scenic.core.object_types import Constructible, disableDynamicProxyFor, setDynamicProxyFor
from scenic.core.requirements import RequirementType
from scenic.core.utils import DefaultIdentityDict
from scenic.domains.driving.simulators import DrivingSimulation
from scenic.syntax import translator, veneer
from scenic.syntax.compiler import compileScenicAST
from scenic.syntax.parser import parse_string

from falsifier.errors import InputError
from falsifier.renderers.raster import MAX_ACTORS
from falsifier.scenarios.scenic.patching import override_attributes
from falsifier.scenarios.scenic.subscenarios import extend_scenario_classes, is_termination_requested

REJECTIONS = (RejectSimulationException, RejectionException, GuardViolation)

_GLOBALS = ("currentSimulation", "currentScenario", "runningScenarios", "_globalParameters", "inInitialScenario")
_CONTAINERS = (list, dict, set, deque, np.ndarray)


def use_blueprints(blueprints: Any, release: str) -> None:
    """Points Scenic's module of CARLA blueprints at those of one release, whichever is installed."""
    blueprints.ids, blueprints.dims = blueprints._IDS[release], blueprints._DIMS[release]


def get_distribution(node: Any) -> Any:
    """Return the distribution from which `node` is sampled. Pruning may have replaced it with a narrower one."""
    return node._conditioned


@contextmanager
def isolate_random_state() -> Iterator[None]:
    """Restore the global generators that Scenic draws from on exit. Call `seed_generators` within it."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def seed_generators(seed: int | str) -> None:
    random.seed(seed)
    np.random.seed(random.getrandbits(32))  # noqa: NPY002


@lru_cache(maxsize=32)
def _translate_source(source: str, filename: str) -> Any:
    """Parsing the world models is most of a compilation, and Scenic does it again for each program."""
    source = io.StringIO(source.removeprefix("\ufeff"), newline=None).read()  # as Python reads its own files
    return compileScenicAST(parse_string(source, "exec", filename=filename), filename=filename)


class CompiledProgram:
    """A program, as a graph of random values in an order that is the same in every process."""

    def __init__(self, path: Path) -> None:
        # Scenic keeps what only a `require` reaches in a set. The order of creation is one that does not vary.
        self._creation_order: dict[int, int] = {}
        counter, create = itertools.count(), Samplable.__init__

        def record_creation(node: Any, dependencies: Any) -> None:
            self._creation_order[id(node)] = next(counter)
            create(node, dependencies)

        register = DynamicScenario._registerObject

        def register_with_limit(scenario: Any, obj: Any) -> None:  # Scenic goes on to test every pair of objects
            if len(scenario._objects) > MAX_ACTORS:
                raise InputError(f"A scene has at most {MAX_ACTORS} actors, and {path.name} makes more.")
            register(scenario, obj)

        veneer.currentBehavior = None
        limit = override_attributes(DynamicScenario, _registerObject=register_with_limit)
        once = override_attributes(
            translator, parse_string=lambda text, *_, **__: text, compileScenicAST=_translate_source
        )
        with override_attributes(Samplable, __init__=record_creation), limit, once, extend_scenario_classes():
            self.scenario = scenario = scenic.scenarioFromFile(str(path), mode2D=True)
        self._top = top = scenario.dynamicScenario
        self.nodes: list[Any] = []  # each after all that it depends on
        seen: set[int] = set()
        for root in self._sort_nodes(scenario.dependencies):
            self._visit_node(root, seen)
        # Scenic gives an episode the values of the program's names only if the program defines a behaviour.
        scenario.behaviorNamespaces.setdefault(
            "__main__", top._dummyNamespace or (top._setup or top._compose).__globals__
        )
        local_names = [
            names for module, names in scenario.behaviorNamespaces.items() if not module.startswith("scenic.")
        ]
        self._variables = dict(top._dummyNamespace or {name: vars(top).get(name) for name in sorted(top._locals)})
        self._namespaces = [(names, dict(names)) for names in local_names]
        for record in scenario.recordedExprs:
            record.recConfig = None  # `record ... to` would write a file for every episode and every replay

    def _sort_nodes(self, nodes: Any) -> list[Any]:
        return sorted(filter(needsSampling, nodes), key=lambda node: self._creation_order.get(id(node), -1))

    def _visit_node(self, node: Any, seen: set[int]) -> None:
        if id(node) not in seen:
            seen.add(id(node))
            for child in self.list_children(node):
                self._visit_node(child, seen)
            self.nodes.append(node)

    def list_children(self, node: Any) -> list[Any]:
        return self._sort_nodes(get_distribution(node)._dependencies)

    @property
    def variables(self) -> dict[str, Any]:
        """The program's top-level names."""
        imported = {name: value for _, names in self._namespaces for name, value in names.items()}
        combined = self._variables | {name: value for name, value in imported.items() if name not in self._variables}
        return {name: value for name, value in combined.items() if not name.startswith("_")}

    @property
    def instances(self) -> tuple[Any, ...]:
        """The objects and the points."""
        return self.scenario._instances

    def list_required_nodes(self) -> list[tuple[int, Any]]:
        """What each `require` depends on, with its line."""
        return [
            (each.line, node) for each in self.scenario.requirements for node in self._sort_nodes(each.dependencies)
        ]

    @property
    def creates_objects(self) -> bool:
        """Whether objects may appear while it runs."""
        return self._top._compose is not None

    def get_time_limit(self, step_seconds: float) -> float | None:
        """That of `terminate after`, in seconds."""
        limit = self._top._timeLimit
        return limit if limit is None or self._top._timeLimitIsInSeconds else limit * step_seconds

    def sample_values(self, samplers: Mapping[int, Callable[[Any], Any]]) -> Any:
        """Every node's value. `samplers` gives, by id, the functions that take the place of some nodes' own."""
        values = DefaultIdentityDict()
        for node in self.nodes:
            values[node] = (samplers.get(id(node)) or get_distribution(node).sampleGiven)(values)
        return values

    def find_violation(self, values: Any, requirements: Any) -> str | None:
        """Return the message of the first of `requirements` that `values` violates, or None."""
        try:
            return next((each.violationMsg for each in requirements if each.falsifiedBy(values)), None)
        except RejectionException as rejection:
            return str(rejection)
        finally:
            self._restore_namespaces()

    def build_scene(self, values: Any) -> Any:
        try:
            return self.scenario._makeSceneFromSample(values)
        finally:
            self._restore_namespaces()

    def _restore_namespaces(self) -> None:
        """Restore the program's namespaces, in which evaluating a requirement leaves its sampled values."""
        for names, original_names in self._namespaces:
            names.update(original_names)

    def override_behaviour(self, behaviour: str, override: Callable[..., Iterator[Any] | None]) -> None:
        """Lets `override(agent, ...)` take over a behaviour of the driving domain, whenever it gives a generator."""
        kind = self.scenario.behaviorNamespaces["scenic.domains.driving.behaviors"][behaviour]
        original = kind.makeGenerator

        def generate_actions(running: Any, agent: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
            yield from override(agent, *args, **kwargs) or original(running, agent, *args, **kwargs)

        generate_actions.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        kind.makeGenerator = generate_actions


def is_instance(node: Any) -> bool:
    return isinstance(node, Constructible)


class SteppableSimulation(DrivingSimulation):
    """A Scenic simulation that its caller advances step by step, so that several can be interleaved.

    Scenic runs a whole simulation inside the constructor, on global state. This class holds a copy of that state, and
    installs it within `activate_globals`. Call `start_simulation`, `evaluate_step`, `execute_behaviours`,
    `refresh_objects` and `stop_simulation` only inside that context.
    """

    def __init__(self, scene: Any, timestep: float, seed: int) -> None:
        self.scene, self.timestep, self.seed, self.name = scene, timestep, seed, str(seed)
        self.objects: list[Any] = []
        self.agents: list[Any] = []
        self.currentTime, self.verbosity, self.replaying, self._replayOut = 0, 0, False, None
        self._top, self._activation_count = scene.dynamicScenario, 0
        self.last_timed_step = -1  # the latest step spent in a compose block's `do ... for` or `wait for`
        self._copies: dict[int, tuple[Any, Any]] = {}  # by id: the original, kept so its id stays unique, and the copy
        self._top_state = {name: self._copy_mutable(value) for name, value in vars(self._top).items()}
        self._top_state["_dummyNamespace"] = self._top._dummyNamespace
        self._globals: list[Any] = [self, self._top, [], dict(scene.params), self._top._setup is None]
        self._namespaces = [
            (
                names,
                {name: each if name[0] == "_" else self._copy_mutable(each) for name, each in local_names.items()},
                original_names,
            )
            for module, (names, local_names, original_names) in scene.behaviorNamespaces.items()
            if not module.startswith("scenic.")
        ]
        self._proxies: list[Any] = []

    def _copy_mutable(self, value: Any) -> Any:
        """Return this episode's memoised copy of a mutable `value`, since scenes share all non-random values."""
        if isinstance(value, Behavior):
            keywords = {name: self._copy_mutable(each) for name, each in value._kwargs.items()}
            return type(value)(*map(self._copy_mutable, value._args), **keywords)
        if type(value) is tuple:
            return tuple(map(self._copy_mutable, value))
        if not isinstance(value, _CONTAINERS) or (isinstance(value, dict) and "__builtins__" in value):
            return value  # such a dictionary is a module's names, which `activate_globals` swaps in place
        if id(value) not in self._copies:
            duplicate = copy.copy(value)
            self._copies[id(value)] = value, duplicate
            if isinstance(duplicate, list | dict):
                for key, each in list(duplicate.items() if isinstance(duplicate, dict) else enumerate(duplicate)):
                    duplicate[key] = self._copy_mutable(each)
        return self._copies[id(value)][1]

    @contextmanager
    def activate_globals(self) -> Iterator[None]:
        """Install this simulation's global state within the block. Call it within `isolate_random_state`."""
        self._activation_count += 1
        seed_generators(self.seed << 24 | self._activation_count)
        saved_globals, saved_top = [getattr(veneer, name) for name in _GLOBALS], vars(self._top)
        vars(veneer).update(zip(_GLOBALS, self._globals, strict=True), currentBehavior=None)
        self._top.__dict__ = self._top_state
        # The warning about a stuck behaviour takes over SIGALRM, which only the main thread may do.
        timeout, dynamics.stuckBehaviorWarningTimeout = dynamics.stuckBehaviorWarningTimeout, 0
        for names, local_names, _ in self._namespaces:
            names.update(local_names)
        for obj, proxy in zip(self.objects, self._proxies, strict=True):
            setDynamicProxyFor(obj, proxy)
        try:
            yield
        finally:
            self._proxies = [object.__getattribute__(obj, "_dynamicProxy") for obj in self.objects]
            for obj in self.objects:
                disableDynamicProxyFor(obj)
            for names, local_names, original_names in self._namespaces:
                local_names.update(names)
                names.clear()
                names.update(original_names)
            dynamics.stuckBehaviorWarningTimeout = timeout
            self._top.__dict__ = saved_top
            self._globals = [getattr(veneer, name) for name in _GLOBALS]
            vars(veneer).update(zip(_GLOBALS, saved_globals, strict=True), currentBehavior=None)

    def start_simulation(self) -> None:
        top = self._top
        top._bindTo(self.scene)
        top._monitors = [self._copy_mutable(monitor) for monitor in top._monitors]
        # Non-temporal requirements apply only to the initial state, and were checked when the scene was sampled.
        top._temporalRequirements = [
            each for each in top._temporalRequirements if each.proposition.has_temporal_operator
        ]
        self.setup()
        for obj in self.objects:
            for name in obj.properties:
                if isinstance(value := getattr(obj, name), (Behavior, *_CONTAINERS)):
                    setattr(obj, name, self._copy_mutable(value))
        top._start()
        self.updateObjects()

    def evaluate_step(self) -> tuple[dict[str, Any], bool]:
        """The first half of a step: what the program records now, and whether it ends here."""
        top, now = self._top, self.currentTime
        ended = top._step() is not None
        records = {} if now else top._evaluateRecordedExprs(RequirementType.recordInitial, now)
        records |= top._evaluateRecordedExprs(RequirementType.record, now)
        ended |= top._runMonitors() is not None
        ended = ended or top._checkSimulationTerminationConditions() is not None
        return records, ended or is_termination_requested(top)

    @property
    def ego(self) -> Any:
        """The ego of the top-level scenario or, if it has none, the first that a sub-scenario has assigned."""
        return self._top_state["_ego"]

    def execute_behaviours(self, controlled_agent: Any) -> bool:
        """The second half: the behaviours take their actions. Says whether one of them ended the simulation.

        The agent `controlled_agent` cannot: a `terminate` ends only its own behaviour.
        """
        known = set(map(id, self.agents))
        self.agents += [obj for obj in self.objects if obj.behavior and id(obj) not in known]
        agent_actions: dict[Any, Any] = defaultdict(tuple)
        for agent in self.agents:
            actions: Any = agent.behavior._step() if agent.behavior else ()
            if isinstance(actions, _EndSimulationAction | _EndScenarioAction):
                if agent is controlled_agent:
                    agent.behavior._stop()
                    agent.behavior = None
                elif isinstance(actions, _EndSimulationAction) or actions.scenario is self._top:
                    return True
                elif actions.scenario._isRunning:
                    actions.scenario._stop(actions)
                actions = ()
            if len(actions) == 1 and isinstance(actions[0], list | tuple):
                actions = tuple(actions[0])
            if not self.actionsAreCompatible(agent, actions):
                raise InvalidScenarioError(f"agent {agent} tried incompatible action(s) {actions}")
            agent_actions[agent] = agent.lastActions = actions
        self.executeActions(agent_actions)
        return False

    def refresh_objects(self, moved: list[Any]) -> None:
        """Starts the next step, in which only these objects have new properties."""
        self.currentTime += 1
        combined, self.objects = self.objects, moved
        try:
            self.updateObjects()
        finally:
            self.objects = combined

    def stop_simulation(self, *, judged: bool) -> None:
        """If `judged`, a temporal requirement that is still unmet rejects the simulation."""
        try:
            for scenario in veneer.runningScenarios[::-1]:
                scenario._stop("simulation terminated", quiet=not judged)
        finally:
            for agent in self.agents:
                if agent.behavior and agent.behavior._isRunning:
                    agent.behavior._stop()

    def evaluate_final_records(self) -> dict[str, Any]:
        return self._top._evaluateRecordedExprs(RequirementType.recordFinal, self.currentTime)
