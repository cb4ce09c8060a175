"""Gives the code in each directory its own neighboring modules, although `sys.modules` has one entry for each name.

A scope owns the modules that are imported from its directory, or from one that its code adds to `sys.path`. While it is
entered, the modules of every other scope are out of `sys.modules`. Its modules have an `__import__` that enters it, so
an import inside a function finds the same neighbors whatever has been loaded since.
"""

import builtins
import importlib.util
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from falsifier.dependencies import (
    FileRecord,
    add_dependencies,
    find_named_files,
    is_library_file,
    is_recording,
    record_files,
)

_scopes: dict[Path, "ImportScope"] = {}
_entered: list["ImportScope"] = []


@contextmanager
def use_import_scope(directory: Path) -> Iterator["ImportScope"]:
    """Enter the scope of `directory` to load code from it. Modules whose files have changed are imported again."""
    scope = get_import_scope(directory)
    scope._discard_stale_modules()
    with scope.enter_scope():
        yield scope


def get_import_scope(directory: Path) -> "ImportScope":
    """Return the scope of a directory."""
    directory = directory.resolve()
    if directory not in _scopes:
        _scopes[directory] = ImportScope(directory)
    return _scopes[directory]


class ImportScope:
    """The modules of one directory. It is a finder on `sys.meta_path` while it is entered."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.builtins = {**vars(builtins), "__import__": self._import_module}
        self.file_versions: dict[Path, tuple[int, int] | None] = {}
        self._modules: dict[str, ModuleType] = {}
        self._package_names: set[str] = set()  # the top-level names that it owns
        self._added_paths: list[str] = []  # what its code has put on sys.path
        self._outer_paths: list[str] = []

    def _discard_stale_modules(self) -> None:
        """Forget its modules if a file that one of them read has changed, so that they are imported again."""
        if self not in _entered and any(_get_version(path) != entry for path, entry in self.file_versions.items()):
            self._hide_modules()
            self._modules, self._package_names, self.file_versions = {}, set(), {}
        importlib.invalidate_caches()

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        """Resolve imports as for a script in the directory. A library that is already imported is never replaced.

        Afterwards its modules stay in `sys.modules`, where pickle looks for them, unless they displaced another.
        """
        if _entered and _entered[-1] is self:
            yield
            return
        with self._swap_modules(), self._swap_paths():
            outer_finders = _entered[-1:]
            index = sys.meta_path.index(outer_finders[0] if outer_finders else PathFinder)
            sys.meta_path[index : index + len(outer_finders)] = [self]
            _entered.append(self)
            try:
                yield
            finally:
                _entered.pop()
                index = sys.meta_path.index(self)
                sys.meta_path[index : index + 1] = outer_finders

    @contextmanager
    def _swap_modules(self) -> Iterator[None]:
        hidden = {name: module for scope in _scopes.values() for name, module in scope._hide_modules().items()}
        displaced = _pop_packages(self._find_shadowed_names() | self._package_names)
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            self._modules = _pop_packages(self._package_names)
            if _entered:  # the outer scope goes on importing, and must not find these
                sys.modules.update(hidden | displaced)
            else:
                for layer in (displaced, self._modules, hidden):
                    absent = {_get_package(name) for name in layer} - sys.modules.keys()
                    sys.modules.update({name: entry for name, entry in layer.items() if _get_package(name) in absent})

    @contextmanager
    def _swap_paths(self) -> Iterator[None]:
        previous = list(sys.path)
        other_paths = [entry for scope in _scopes.values() if scope is not self for entry in scope._added_paths]
        visible = _subtract_entries(previous, [*other_paths, *(str(scope.directory) for scope in _entered[-1:])])
        self._outer_paths = _subtract_entries(visible, self._added_paths)
        sys.path[:] = initial = [str(self.directory), *visible]
        try:
            yield
        finally:
            added = [
                entry for entry in dict.fromkeys(_subtract_entries(sys.path, initial)) if entry not in self._added_paths
            ]
            prepended = [entry for entry in added if entry in sys.path[: len(sys.path) - len(visible)]]
            sys.path[:] = [*prepended, *previous, *_subtract_entries(added, prepended)]
            self._added_paths += added

    def get_module(self, name: str) -> ModuleType | None:
        """Return the loaded module that an import of `name` gives in this scope."""
        return self._modules.get(name) or sys.modules.get(name)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if path is not None and _get_package(name) not in self._package_names:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not (path is not None or self._is_neighbor(spec)):
            return None
        if type(spec.loader) is SourceFileLoader and spec.origin:
            spec.loader = ScopedLoader(name, spec.origin, self)
        elif spec.origin:  # an extension is loaded once a process, and Scenic unloads its own modules
            return None
        self._package_names.add(_get_package(name))
        return spec

    def _is_neighbor(self, spec: ModuleSpec) -> bool:
        location = Path(next(iter(spec.submodule_search_locations or ()), None) or spec.origin or "")
        scope_paths = [self.directory, *(Path(entry).resolve() for entry in sys.path if entry not in self._outer_paths)]
        return location.parent.resolve() in scope_paths and not is_library_file(location.resolve())

    def _find_shadowed_names(self) -> set[str]:
        """Return the names of neighbors under which the calling program has imported other files of its own."""
        shadowed = set()
        for name in {entry.name.removesuffix(".py") for entry in self.directory.glob("*")} & sys.modules.keys():
            file, spec = getattr(sys.modules[name], "__file__", None), PathFinder.find_spec(name, [str(self.directory)])
            if file and spec and spec.origin and name != "__main__":
                path = Path(file).resolve()
                shadowed |= set() if path == Path(spec.origin).resolve() or is_library_file(path) else {name}
        return shadowed

    def _hide_modules(self) -> dict[str, ModuleType]:
        """Take its modules out of `sys.modules`, and return those that were there."""
        is_innermost = bool(_entered) and _entered[-1] is self
        present = [name for name in self._package_names if sys.modules.get(name, ...) is self._modules.get(name)]
        hidden = _pop_packages(self._package_names if is_innermost else present)
        self._modules |= hidden
        return hidden

    def _import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        absolute_name = importlib.util.resolve_name("." * level + name, globals["__package__"]) if level else name
        loaded = sys.modules.get(absolute_name)
        is_complete = loaded is not None and all(entry in vars(loaded) for entry in fromlist or ())
        if is_complete and not _entered and self._is_scoped_or_library(absolute_name):
            module = builtins.__import__(name, globals, locals, fromlist, level)
        else:
            with self.enter_scope():
                module = builtins.__import__(name, globals, locals, fromlist, level)
        for entry in (absolute_name, *(f"{absolute_name}.{child}" for child in fromlist or ())):
            self.record_module_files(entry)
        return module

    def _is_scoped_or_library(self, name: str) -> bool:
        module = sys.modules[name]
        file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        return module is self._modules.get(name) or file is None or is_library_file(Path(file))

    def record_module_files(self, name: str) -> None:
        """Record the files that a module and its packages read when they were imported, which may be long ago."""
        while name and is_recording():
            loader = getattr(self.get_module(name), "__loader__", None)
            if isinstance(loader, ScopedLoader):
                add_dependencies(loader.record.get_inputs())
            elif type(loader) is SourceFileLoader and not is_library_file(path := Path(loader.path).resolve()):
                add_dependencies([path])
            name = name.rpartition(".")[0]


class ScopedLoader(SourceFileLoader):
    """Executes a user's file in its scope, and records the files that it reads."""

    def __init__(self, name: str, path: str, scope: ImportScope) -> None:
        super().__init__(name, path)
        self.scope, self.record = scope, FileRecord()

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFileLoader, (self.name, self.path)  # for a module that is sent to a worker by value

    def get_code(self, fullname: str) -> CodeType:
        """Cached bytecode is not used: it passes for current after an edit of equal length within the same second."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.scope.builtins
        with record_files() as self.record:
            add_dependencies(find_named_files(Path(self.path), self.scope.directory))
            super().exec_module(module)
        for path in self.record.get_inputs():
            self.scope.file_versions.setdefault(path, _get_version(path))


def _get_version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _subtract_entries(entries: Sequence[str], removed: Sequence[str]) -> list[str]:
    """Return `entries` less one occurrence of each of `removed`."""
    remaining = list(entries)
    for entry in removed:
        with suppress(ValueError):
            remaining.remove(entry)
    return remaining


def _get_package(name: str) -> str:
    return name.partition(".")[0]


def _pop_packages(package_names: Collection[str]) -> dict[str, ModuleType]:
    """Take the top-level modules `package_names` out of `sys.modules`, with their submodules."""
    names = [name for name in list(sys.modules) if _get_package(name) in package_names] if package_names else []
    return {name: sys.modules.pop(name) for name in names}
