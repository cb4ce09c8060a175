"""Writes a run to its store, and reads the data needed to resume it."""

from __future__ import annotations

import fcntl
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.runs import store, strict_json
from falsifier.runs.episodes import Outcome, matches_blame
from falsifier.runs.journal import JournalEntry, StoredBatch, StrategyInitialState
from falsifier.runs.result import History, Result, RunMetadata, RunStatistics
from falsifier.runs.store import (
    APPLICATION,
    FILE,
    FORMAT,
    HISTORY,
    PUT,
    DirectoryPath,
    open_snapshot,
    wrap_write_errors,
)

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {FORMAT};
CREATE TABLE documents (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE episodes (
    id INTEGER PRIMARY KEY, batch INTEGER NOT NULL, point BLOB NOT NULL, scene TEXT NOT NULL, seed INTEGER NOT NULL,
    outcome TEXT NOT NULL, robustness TEXT NOT NULL, broken TEXT NOT NULL, steps INTEGER NOT NULL, blame TEXT,
    error TEXT
);
CREATE TABLE replays (episode INTEGER PRIMARY KEY REFERENCES episodes, confirmed INTEGER NOT NULL, diagnosis TEXT);
"""
_BATCHES = "CREATE TABLE IF NOT EXISTS batches (id INTEGER PRIMARY KEY, allowed INTEGER NOT NULL)"
_DELETE_DERIVED = "DELETE FROM documents WHERE name IN ('analysis', 'clips')"
# Write-ahead logging lets `show` read a run in progress, and spares a flush to disk for each batch.
_LOGGING = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"


def read_metadata(directory: DirectoryPath) -> RunMetadata | None:
    """Return the metadata of the run in `directory`, or None if there is no run or it was killed before storing any."""
    path = store.get_store_path(directory)
    if not os.path.isfile(path):
        return None
    # Unlike a reader, this connection can roll back a killed writer's transaction. `open_snapshot` reports damage.
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as db:
        if not db.execute("SELECT count(*) FROM sqlite_schema").fetchone()[0]:
            return None
    with open_snapshot(directory) as db:
        return store.load_metadata(db)


class StoreJournal:
    """The single writer of a run. Each entry is one transaction, so a reader never sees a partial batch."""

    def __init__(self, directory: DirectoryPath, plan: RunMetadata, resume: bool) -> None:
        self.directory, self._plan = Path(directory).expanduser().absolute(), plan
        self._created_directories = [
            each for each in (self.directory, *self.directory.parents) if not os.path.exists(each)
        ]
        self._batches = 0
        with ExitStack() as resources:
            self._acquire_lock(directory, resources)
            path = self.directory / FILE
            if os.path.lexists(path) and not resume:
                raise InputError(
                    f"{directory} already holds a run, and runs are never overwritten. Use --resume to continue it."
                )
            self.resumed = read_metadata(self.directory)  # the stored plan
            with ExitStack() as undo, wrap_write_errors(self.directory):
                if not self.resumed:
                    undo.callback(self._remove_files)
                self._db = resources.enter_context(closing(sqlite3.connect(path)))
                if not self.resumed:
                    self._create_schema()
                undo.pop_all()
            self._resources = resources.pop_all()

    def append_entry(self, entry: JournalEntry) -> None:
        replays = [(each.id, True, each.diagnosis and strict_json.to_json(each.diagnosis)) for each in entry.confirmed]
        with wrap_write_errors(self.directory), self._db:
            if entry.batch:
                self._batches += 1
                rows = self._build_rows(entry.batch, entry.stats.episodes)
                self._db.executemany("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
                self._db.execute("INSERT INTO batches VALUES (?, ?)", (self._batches, entry.limit))
            self._db.executemany(
                "INSERT INTO replays VALUES (?, ?, ?)", replays + [(each, False, None) for each in entry.flaky]
            )
            self._db.execute(_DELETE_DERIVED)  # they describe fewer episodes than the run now has
            self._db.execute(PUT, ("tally", strict_json.to_json(vars(entry.stats))))

    def get_stats(self) -> RunStatistics:
        with open_snapshot(self.directory) as db:
            return store.load_stats(db)

    def get_result(self) -> Result:
        return store.open_run(self.directory)

    def close(self, *, keep: bool) -> None:
        with self._resources:
            # A finished run is one plain file, which opens in a read-only folder. A reader may prevent that.
            with closing(self._db), suppress(sqlite3.OperationalError):
                self._db.execute("PRAGMA journal_mode = DELETE")
            if not keep:
                self._remove_files()

    def read_initial_state(self) -> StrategyInitialState:
        assert self.resumed
        stored = store.read_document(
            self.directory, "origin", lambda each: StrategyInitialState(*map(each.get, StrategyInitialState._fields))
        )
        return stored or StrategyInitialState(0, self.resumed.budget, self.resumed.stop_at)

    def read_batches(self) -> Iterator[StoredBatch]:
        query = f"SELECT {HISTORY}, confirmed, batch FROM episodes LEFT JOIN replays ON id = episode ORDER BY id"
        with open_snapshot(self.directory) as db:
            has_table = db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'batches'").fetchone()
            limits, count = dict(db.execute("SELECT id, allowed FROM batches") if has_table else ()), 0
            for self._batches, group in groupby(db.execute(query), lambda row: row[-1]):
                rows = list(group)
                confirmed, count = np.array([row[-2] for row in rows], object), count + len(rows)
                batch = store.parse_history(rows, self._plan)
                yield StoredBatch(limits.get(self._batches, len(rows)), batch, confirmed == 1, confirmed == 0)
            if count != store.load_stats(db).episodes:
                raise ValueError(f"its {count} episodes do not match its stored count")

    def read_check_episodes(self, count: int) -> tuple[list[int], History | None]:
        """The last `count` counterexamples and the last `count` episodes that passed, with their ids."""
        kinds = ("replays CROSS JOIN episodes ON id = episode WHERE confirmed", "episodes WHERE outcome = 'passed'")
        with open_snapshot(self.directory) as db:
            query = f"SELECT {HISTORY}, id FROM {{}} ORDER BY id DESC LIMIT {count}"
            rows = [row for kind in kinds for row in db.execute(query.format(kind))]
            return [row[-1] for row in rows], store.parse_history(rows, self._plan) if rows else None

    def reopen_run(self, plan: RunMetadata, stats: RunStatistics, origin: StrategyInitialState) -> None:
        """Makes the run one in progress again, with new limits. Failures of other blames are listed anew at its end."""
        changed = {name: getattr(plan, name) for name in ("budget", "minutes", "stop_at", "timeout")}
        changed |= {name: value for name in ("setup", "parts") if (value := getattr(plan, name))}
        with wrap_write_errors(self.directory):
            self._db.executescript(f"{_LOGGING} BEGIN; {_BATCHES}; {_DELETE_DERIVED}")
            with self._db:
                replays = self._db.execute("SELECT id, blame FROM replays CROSS JOIN episodes ON id = episode")
                others = [(id,) for id, blame in replays if not matches_blame(blame, plan.blame)]
                self._db.executemany("DELETE FROM replays WHERE episode = ?", others)
                self._put_documents(
                    plan=store.load_document(self._db, "plan") | changed, tally=vars(stats), origin=origin._asdict()
                )

    def _acquire_lock(self, directory: DirectoryPath, resources: ExitStack) -> None:
        """Lock the directory. The kernel releases the lock when its holder exits, so it is never stale."""
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            handle = os.open(self.directory, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot make the run directory {directory}: {error.strerror}.") from None
        resources.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{directory} already holds a run in progress: another process is writing to it."
            ) from None
        except OSError:
            return  # a network file system with no locks; the episodes' primary key still stops a second writer
        resources.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a child that the system forked shares the handle

    def _create_schema(self) -> None:
        written = {"release": version("falsifier"), "started": datetime.now(UTC).isoformat(timespec="seconds")}
        self._db.executescript(f"{_LOGGING} BEGIN; {_SCHEMA} {_BATCHES}")
        with self._db:
            self._put_documents(
                plan=vars(self._plan) | {"space": self._plan.space.describe()} | written, tally=vars(RunStatistics())
            )

    def _put_documents(self, **documents: Any) -> None:
        self._db.executemany(PUT, [(name, strict_json.to_json(each)) for name, each in documents.items()])

    def _remove_files(self) -> None:
        for suffix in ("", "-wal", "-shm", "-journal"):
            (self.directory / f"{FILE}{suffix}").unlink(missing_ok=True)
        for directory in self._created_directories:
            with suppress(OSError):  # the directory is not empty
                directory.rmdir()

    def _build_rows(self, batch: History, last_id: int) -> Iterator[tuple[Any, ...]]:
        space, episodes, count = self._plan.space, batch.episodes, len(batch.seeds)
        return zip(
            range(last_id - count + 1, last_id + 1),
            [self._batches] * count,
            [point.tobytes() for point in batch.points.astype("<f8")],
            map(json.dumps, space.plain(space.decode(batch.points))),
            batch.seeds.tolist(),
            [Outcome(each).name for each in episodes.outcome.tolist()],
            map(strict_json.to_json, episodes.robustness.tolist()),
            map(json.dumps, episodes.broken.tolist()),
            episodes.steps.tolist(),
            episodes.blame,
            [each and each.encode(errors="replace").decode() for each in episodes.error],
            strict=True,
        )
