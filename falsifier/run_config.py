"""The configuration of a run, which is stored with it so that the system can be rebuilt for replay."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from falsifier import scenarios
from falsifier.dependencies import add_dependencies, record_files
from falsifier.errors import InputError
from falsifier.import_scopes import use_import_scope
from falsifier.loop.system_config import Rig
from falsifier.monitors import as_rulebook, read_spec
from falsifier.runs import Evaluator, Result
from falsifier.runs.evaluator import wrap_startup_errors
from falsifier.runs.fingerprints import compute_fingerprint, describe_changes, digest_dependencies, digest_search_files
from falsifier.runs.parallel_evaluation import WorkerConfig, use_workers
from falsifier.runs.result import RunMetadata
from falsifier.runs.run import RunOptions, run_with_options
from falsifier.scenarios.replication import is_safe_to_replicate, is_self_contained
from falsifier.scenarios.scenario import Scenario

_OBJECT = "python"  # the stored stand-in for a Python object is {"python": its name}


@dataclass(frozen=True)
class Setup:
    """A scenario, its overrides and the components under test, as the options of `falsifier run` define them.

    Args:
        scenario: The name of a built-in scenario, the path of a scenario file, or a Scenario.
        settings: Fixed values or narrowed ranges of factors, as `Space.set` takes them.
        spec: A spec, or the path of one, that replaces the scenario's.
        rig: The detector, controller, physics, renderer, camera and device.
        is_stored: Whether `spec` comes from a stored run or suite, and so is not rejected as ambiguous.

    >>> Setup("lead-brake", settings={"fog": (0, 0.3)}, rig=Rig(detector="truth")).describe()["settings"]
    {'fog': (0, 0.3)}
    """

    scenario: str | Path | Scenario
    settings: Mapping[str, Any] = field(default_factory=dict)
    spec: Any = None
    rig: Rig = field(default_factory=Rig)
    is_stored: bool = False
    # The digests of the files that the last build read.
    _dependencies: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def build(self) -> Evaluator:
        """Load the scenario and the user's code, and return an evaluator.

        Raises:
            InputError: The scenario, a setting, the spec or the rig is invalid.
            SystemUnderTestError: Building the system raised an exception.
        """
        with record_files() as scenario_files:
            scenario = self.scenario if isinstance(self.scenario, Scenario) else _load_scenario(str(self.scenario))
        # The quick checks come before the system, whose model may take long to load.
        space = scenario.space.set(**self.settings)
        rulebook = as_rulebook(scenario.spec if self.spec is None else self._read_spec(), is_stored=self.is_stored)
        with wrap_startup_errors(), record_files() as system_files:
            subject = Evaluator.from_spec(scenario.build(self.rig), space, rulebook)
        self._dependencies.clear()
        self._dependencies.update(digest_dependencies(scenario_files.get_inputs() | system_files.get_inputs()))
        return subject

    @contextmanager
    def spread(
        self,
        *,
        workers: int | None = None,
        ray: str | None = None,
        timeout: float | None = None,
        episodes: int | None = None,
    ) -> Iterator[Evaluator]:
        """Build an evaluator that uses workers within a `with` block. Each worker builds this setup itself.

        Args:
            workers: The process count, as in `falsify`.
            ray: The cluster address, as in `falsify`.
            timeout: The limit per episode in seconds, as in `falsify`.
            episodes: The expected episode count, from which the default worker count is chosen.

        Yields:
            An evaluator, whose `judge(scenes)` simulates scenes and assigns blame.

        Raises:
            InputError: An argument or the setup is invalid.
            SystemUnderTestError: The system cannot start.
        """
        subject = self.build()
        spec = self.spec and subject.rulebook  # a file of formulas is read once
        recipe = partial(_build_and_verify_digests, replace(self, spec=spec), self.get_fingerprints())
        config = WorkerConfig(recipe, self._is_replicable(subject), self.rig.device)
        with use_workers(
            subject, workers=workers, ray=ray, timeout=timeout, episodes=episodes, config=config
        ) as parallel:
            yield parallel

    def run(self, **options: Unpack[RunOptions]) -> Result:
        """Search for counterexamples. A stored run also records this setup, so it can be replayed.

        Args:
            **options: The keyword arguments of `falsify`: budget, minutes, stop_at, alpha, seed, search, blame, out,
                resume, workers, ray, timeout and progress.

        Returns:
            The statistics and the confirmed counterexamples.

        Raises:
            InputError: An option or the setup is invalid, or `out` holds a run that cannot be resumed.
            SystemUnderTestError: The system cannot start, or every episode ended in an error.
        """
        episodes = budget if isinstance(budget := options.get("budget"), int) else None
        return run_with_options(partial(self.spread, episodes=episodes), options, self.attach_to_metadata)

    def attach_to_metadata(self, plan: RunMetadata) -> RunMetadata:
        """Return `plan` with this setup's description and fingerprints. Call `build` first."""
        return replace(plan, setup=self.describe(), parts=digest_search_files(plan.search) | self.get_fingerprints())

    def get_fingerprints(self) -> dict[str, str]:
        """Return directory-independent fingerprints of the scenario, rig and loaded files. Call `build` first."""
        named = {"scenario": self.scenario} | {part: each for part, each in vars(self.rig).items() if part != "device"}
        identities = {
            part: compute_fingerprint(_describe_value(value)) for part, value in named.items() if _describe_value(value)
        }
        return identities | self._dependencies

    def describe(self) -> dict[str, Any]:
        """Return the setup as JSON data, with the base directory of its paths. Python objects are only named."""
        spec = None if self.spec is None else as_rulebook(self._read_spec(), is_stored=self.is_stored).text or self.spec
        return {
            "scenario": _describe_value(self.scenario),
            "settings": dict(self.settings),
            "spec": _describe_value(spec),
            "rig": {part: _describe_value(value) for part, value in vars(self.rig).items()},
            "folder": str(Path.cwd()),
        }

    @staticmethod
    def from_result(
        result: Result, *, settings: Mapping[str, Any] | None = None, spec: Any = None, **rig: Any
    ) -> Setup:
        """Return the setup of a run, with its paths resolved for the current working directory.

        Args:
            result: A run made by `Setup.run` or `falsifier run`.
            settings: Factor settings that override the stored ones.
            spec: A spec that replaces the stored one.
            **rig: Fields of Rig that replace the stored ones.

        Raises:
            InputError: The run has no setup, or a part was a Python object and is not replaced.
        """
        return Setup.from_description(result.plan.setup, settings=settings, spec=spec, **rig)

    @staticmethod
    def from_description(
        stored: Mapping[str, Any] | None, *, settings: Mapping[str, Any] | None = None, spec: Any = None, **rig: Any
    ) -> Setup:
        """The inverse of `describe`, with the changes that `from_result` takes."""
        directory, scenario, old_spec, old_rig, old_settings = _unpack_setup(stored)
        if "detector" in rig:
            old_rig = replace(old_rig, detector_options={})  # they described the other model
        for part in {"detector_options", "camera"} & rig.keys():
            rig[part] = {**getattr(old_rig, part), **rig[part]}
        kept = {
            part: _restore_value(part, value, directory) for part, value in vars(old_rig).items() if part not in rig
        }
        return Setup(
            _restore_value("scenario", scenario, directory),
            {**old_settings, **(settings or {})},
            _require_rebuildable("spec", old_spec) if spec is None else spec,
            Rig(**kept, **rig),
            is_stored=spec in (None, old_spec),
        )

    def _is_replicable(self, subject: Evaluator) -> bool:
        """Return whether the system is small and runs only built-in code or a self-contained Scenic program."""
        name = str(self.scenario) if isinstance(self.scenario, str | Path) else ""
        known = name in scenarios.LIBRARY or (name.lower().endswith(".scenic") and is_self_contained(Path(name)))
        return known and subject.rulebook.text is not None and is_safe_to_replicate(self.rig)

    def _read_spec(self) -> Any:
        return read_spec(str(self.spec)) if isinstance(self.spec, str | Path) else self.spec


def _load_scenario(source: str) -> Scenario:
    if not source.lower().endswith(".scenic"):
        return scenarios.load(source)
    # Scenic imports a program's Python neighbors itself.
    with use_import_scope(Path(source).expanduser().parent) as scope:
        scenario = scenarios.load(source)
    add_dependencies(scope.file_versions)
    return scenario


def rebuild_subject(
    result: Result, *, settings: Mapping[str, Any] | None = None, spec: Any = None, **rig: Any
) -> Evaluator:
    """Build the system of a stored run again, with the changes that `Setup.from_result` takes, and check it as `run`
    does.

    Raises:
        InputError: A factor's unit has changed since the run, or the model is misread.
        SystemUnderTestError: The system cannot start.
    """
    subject = Setup.from_result(result, settings=settings, spec=spec, **rig).build()
    units = result.plan.space.units
    subject.space.check_units({name: unit for name, unit in units.items() if name not in (settings or {})})
    subject.preflight()
    return subject


def _build_and_verify_digests(setup: Setup, parts: Mapping[str, str]) -> Evaluator:
    """Build `setup` in a worker, and raise InputError if its fingerprints differ from the driver's `parts`."""
    subject = setup.build()
    if changes := describe_changes(parts, setup.get_fingerprints()):
        raise InputError(f"A loaded file differs from the one that the run started with: {changes[0]}.")
    return subject


def relocate_setup(stored: Mapping[str, Any] | None, new_base: Path, **rig: Any) -> dict[str, Any]:
    """Return a setup description with the `rig` overrides, and paths relative to `new_base`. Imports nothing."""
    directory, scenario, spec, old_rig, settings = _unpack_setup(stored)
    if "detector" in rig:
        old_rig = replace(old_rig, detector_options={})
    kept = {
        part: _make_relative(part, value, directory, new_base)
        for part, value in vars(old_rig).items()
        if part not in rig
    }
    return {
        "scenario": _make_relative("scenario", scenario, directory, new_base),
        "settings": settings,
        "spec": _require_rebuildable("spec", spec),
        "rig": kept | {part: _make_relative(part, value, Path.cwd(), new_base) for part, value in rig.items()},
        "folder": str(new_base),
    }


def _unpack_setup(stored: Mapping[str, Any] | None) -> tuple[Path, Any, Any, Rig, dict[str, Any]]:
    """The folder, scenario, spec, rig and settings of a described setup."""
    if stored is None:
        raise InputError(
            "This run was made by falsify() from a Python function, which is not stored, so its system cannot be "
            "built again. To replay a run, put the system in a scenario file and use `falsifier run` or Setup.run."
        )
    try:
        rig, settings = Rig(**stored["rig"]), dict(stored["settings"])
        return Path(stored["folder"]), stored["scenario"], stored["spec"], rig, settings
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The run's setup is damaged, or needs a newer release of falsifier: {error}.") from None


def _make_relative(part: str, stored: Any, directory: Path, new_base: Path) -> Any:
    """Rewrite the paths in `stored`, which are relative to `directory`, as relative to `new_base`."""
    if isinstance(_require_rebuildable(part, stored), dict):
        return {name: _make_relative(part, value, directory, new_base) for name, value in stored.items()}
    if not isinstance(stored, str):
        return stored
    segments = stored.split(":")
    if len(segments) > 1 and segments[0].isidentifier() and (directory / f"{segments[0]}.py").is_file():
        segments[0] += ".py"  # a module in the working directory
    elif _is_local_module(stored, directory):
        segments.insert(0, "./")
    for index, segment in enumerate(segments):
        path = Path(_resolve_path(_resolve_path(segment, directory), Path.cwd()))
        if path.is_absolute():
            relative = os.path.relpath(path.parent.resolve() / path.name, new_base)
            segments[index] = relative if "/" in relative or path.suffix else f"./{relative}"
    return ":".join(segments)


def _describe_value(value: Any) -> Any:
    if type(value) is dict and all(isinstance(each, str | int | float | Path) for each in value.values()):
        return {name: str(each) for name, each in value.items()}
    if value is None or isinstance(value, str | Path):
        return value and str(value)
    return {_OBJECT: getattr(value, "__qualname__", type(value).__qualname__)}


def _require_rebuildable(part: str, stored: Any) -> Any:
    if isinstance(stored, dict) and _OBJECT in stored:
        remedy = "Runs of a scenario file can be." if part == "scenario" else f"Name it with --{part}."
        raise InputError(
            f"This run's {part} was the Python object {stored[_OBJECT]}, which is not stored, so the run cannot be "
            f"built again. {remedy}"
        )
    return stored


def _restore_value(part: str, stored: Any, directory: Path) -> Any:
    """Resolve the paths and local modules in `stored` against `directory`."""
    if isinstance(_require_rebuildable(part, stored), dict):
        return {name: _restore_value(part, value, directory) for name, value in stored.items()}
    if not isinstance(stored, str):
        return stored
    if _is_local_module(stored, directory) and directory != Path.cwd():
        return f"{directory}:{stored}"
    return ":".join(_resolve_path(segment, directory) for segment in stored.split(":"))


def _is_local_module(reference: str, directory: Path) -> bool:
    """Return whether `reference` is `module:name`, for a module that lies in `directory`."""
    module, colon, _ = reference.partition(":")
    if not colon or not all(name.isidentifier() for name in module.split(".")):
        return False
    path = directory.joinpath(*module.split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def _resolve_path(segment: str, directory: Path) -> str:
    """Resolve `segment` against `directory` if it is an existing path. A bare word such as truth is never a path."""
    is_path = ("/" in segment or Path(segment).suffix) and (directory / segment).exists()
    return str(directory / segment) if is_path else segment
