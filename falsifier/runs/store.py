"""The run store: one SQLite file in the run directory. docs/runs.md defines its stable format."""

from __future__ import annotations

import json
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import FalsifierError, InputError
from falsifier.runs import strict_json
from falsifier.runs.episodes import Episodes, Outcome
from falsifier.runs.result import Counterexample, History, Result, RunMetadata, RunStatistics, sort_counterexamples
from falsifier.space import Space

FILE = "run.sqlite"
FORMAT = 1
APPLICATION = int.from_bytes(b"FALS")

PUT = "INSERT OR REPLACE INTO documents VALUES (?, ?)"
HISTORY = "point, seed, outcome, robustness, broken, steps, blame, error"
_CHUNK = 10_000
_EPISODE = "id, scene, seed, outcome, robustness, broken, blame"

DirectoryPath = str | os.PathLike[str]


@dataclass(frozen=True)
class StoredEpisode:
    """One episode of a stored run, whatever its outcome."""

    id: int
    scene: dict[str, Any]
    seed: int
    outcome: str
    robustness: float  # of the leading rule; NaN if rejected or in error
    broken: tuple[str, ...]
    blame: str | None


def open_run(folder: DirectoryPath) -> Result:
    """Read a stored run, finished or in progress, without executing its code or modifying it.

    Args:
        folder: The run directory, or its run.sqlite file.

    Returns:
        The result as of the last stored batch.

    Raises:
        InputError: There is no run, or it is damaged or has a newer format.
    """
    with open_snapshot(folder) as db:
        plan, stats, confirmed = load_metadata(db), load_stats(db), []
        query = f"SELECT {_EPISODE}, diagnosis FROM replays CROSS JOIN episodes ON id = episode WHERE confirmed"
        for *row, diagnosis in db.execute(query):
            each, diagnosis = _parse_episode(row, plan), diagnosis and json.loads(diagnosis)
            confirmed.append(
                Counterexample(each.id, each.scene, each.seed, each.robustness, each.broken, each.blame, diagnosis)
            )
        if len(confirmed) != stats.found:
            raise ValueError(f"it counts {stats.found} counterexamples and holds {len(confirmed)}")
        absolute_path = get_store_path(folder).parent.absolute()
        return Result(
            **vars(stats),
            counterexamples=sort_counterexamples(confirmed, plan),
            plan=plan,
            folder=absolute_path,
            history=partial(_load_history, absolute_path, stats.episodes),
        )


def read_episode(directory: DirectoryPath, id: int) -> StoredEpisode:
    """Return episode `id`, counted from 1, of a stored run. Raises InputError if there is no such episode."""
    with open_snapshot(directory) as db:
        count = db.execute("SELECT coalesce(max(id), 0) FROM episodes").fetchone()[0]
        if 1 <= id <= count:
            return _parse_episode(
                db.execute(f"SELECT {_EPISODE} FROM episodes WHERE id = ?", (id,)).fetchone(), load_metadata(db)
            )
    raise InputError(
        f"{directory} has no id {id}: it holds {count} episodes. `falsifier show` lists the counterexamples."
    )


def read_document[Parsed](directory: DirectoryPath, name: str, parse: Callable[[Any], Parsed]) -> Parsed | None:
    """Return `parse(document)` for the document `name` of a run, or None if it does not exist."""
    with open_snapshot(directory) as db:
        document = load_document(db, name)
        return None if document is None else parse(document)


def add_document(directory: DirectoryPath, name: str, document: Any) -> None:
    """Keeps something that was derived from a run, such as its analysis, with the run."""
    with wrap_write_errors(directory), closing(sqlite3.connect(get_store_path(directory))) as db, db:
        db.execute(PUT, (name, strict_json.to_json(document)))


def get_store_path(directory: DirectoryPath) -> Path:
    path = Path(directory).expanduser()
    return path if path.name == FILE else path / FILE


@contextmanager
def wrap_write_errors(directory: DirectoryPath) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        # A quota or a limit on the size of files reaches SQLite as an I/O error.
        full = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR"))
        advice = " If the disk is full, free space and resume the run; its stored batches are intact." if full else ""
        raise InputError(f"Cannot write to the run in {directory}: {error}.{advice}") from None


@contextmanager
def open_snapshot(directory: DirectoryPath) -> Iterator[sqlite3.Connection]:
    """Yield a read-only snapshot of a run. Malformed content raises an InputError that names the file."""
    path = get_store_path(directory)
    if not os.path.isfile(path):
        raise InputError(f"There is no run in {directory}: it has no {FILE}.")
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            db.executescript("PRAGMA trusted_schema = OFF; BEGIN")
            application, stored_format, pages, page_size = (
                db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "page_count", "page_size")
            )
            if application != APPLICATION:
                raise ValueError("it is empty, or was not written by falsifier")
            if stored_format > FORMAT:
                raise InputError(
                    f"{path} has format {stored_format}, newer than this release reads ({FORMAT}). Upgrade falsifier."
                )
            if db.execute("PRAGMA journal_mode").fetchone()[0] != "wal" and path.stat().st_size < pages * page_size:
                raise ValueError("its last page is cut short")
            yield db
    except FalsifierError:
        raise
    except (sqlite3.Error, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path} is truncated, damaged or not a run: {error}.") from None


def load_document(db: sqlite3.Connection, name: str) -> Any:
    row = db.execute("SELECT json FROM documents WHERE name = ?", (name,)).fetchone()
    return row and json.loads(row[0])


def _select_fields(kind: Any, document: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that are fields of a dataclass. A later release may add others without changing the format."""
    return {each.name: document[each.name] for each in fields(kind) if each.name in document}


def load_metadata(db: sqlite3.Connection) -> RunMetadata:
    stored = _select_fields(RunMetadata, load_document(db, "plan"))
    stored.update(space=Space.from_description(stored["space"]), rules=tuple(stored["rules"]))
    return RunMetadata(**stored)


def load_stats(db: sqlite3.Connection) -> RunStatistics:
    counts = _select_fields(RunStatistics, load_document(db, "tally"))
    if not all(isinstance(value, int | float) for name, value in counts.items() if getattr(RunStatistics, name) == 0):
        raise ValueError("its counts are not numbers")
    return RunStatistics(**counts)


def _parse_episode(row: Any, plan: RunMetadata) -> StoredEpisode:
    id, scene, seed, outcome, robustness, broken, blame = row
    values = dict(zip(plan.rules, map(strict_json.parse_number, json.loads(robustness)), strict=True))
    names = tuple(name for name, is_broken in zip(plan.rules, json.loads(broken), strict=True) if is_broken)
    leading = values[names[0]] if names else min(values.values())
    scene = json.loads(scene)
    if scene.keys() != plan.space.factors.keys():
        raise ValueError(f"episode {id} does not have the run's factors")
    scene = {name: scene[name] for name in plan.space.factors}  # so that all scenes share one copy of each name
    return StoredEpisode(id, scene, int(seed), Outcome[outcome].name, leading, names, blame)


def _load_history(directory: Path, count: int) -> History:
    with open_snapshot(directory) as db:
        plan, cursor = (
            load_metadata(db),
            db.execute(f"SELECT {HISTORY} FROM episodes WHERE id <= ? ORDER BY id", (count,)),
        )
        if count > db.execute("SELECT coalesce(max(id), 0) FROM episodes").fetchone()[0]:
            raise ValueError(f"it counts {count} episodes and holds fewer")
        points, seeds = np.empty((count, plan.space.dims)), np.empty(count, np.int64)
        episodes = Episodes.allocate_rows(count, len(plan.rules))
        for start in range(0, count, _CHUNK):
            part, rows = parse_history(cursor.fetchmany(_CHUNK), plan), slice(start, start + _CHUNK)
            points[rows], seeds[rows] = part.points, part.seeds
            episodes.put_rows(rows, part.episodes)
        return History(points, seeds, episodes)


def parse_history(rows: Sequence[Any], plan: RunMetadata) -> History:
    """Parse one or more database rows that begin with the columns in `HISTORY`."""
    points, seeds, outcome, robustness, broken, steps, blame, error, *_ = zip(*rows, strict=True)
    shape = (len(rows), len(plan.rules))
    episodes = Episodes(
        outcome=np.array([Outcome[each] for each in outcome], np.int8),
        robustness=np.array(json.loads(f"[{','.join(robustness)}]"), object).astype(float).reshape(shape),
        broken=np.array(json.loads(f"[{','.join(broken)}]"), bool).reshape(shape),
        steps=np.array(steps),
        blame=np.array([each and sys.intern(each) for each in blame], object),
        error=np.array(error, object),
        diagnosis=np.full(len(rows), None),
    )
    return History(
        np.frombuffer(b"".join(points), "<f8").reshape(len(rows), plan.space.dims), np.array(seeds), episodes
    )
