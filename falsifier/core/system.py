"""The interface between the search and a system under test: a function from scenes to traces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from falsifier.space import Scenes, Space

if TYPE_CHECKING:
    from falsifier.monitors import Rulebook

Trace = Mapping[str, Any]
"""`"time"` in seconds, shape (T,) or (B, T), and each signal, shape (B, T). Optional keys:
`"length"`, (B,), how many of the T samples each episode has; `"rejected"`, (B,) bool, scenes that were not admissible;
`"exception"`, (B,), what an episode raised, or None.
"""

System = Callable[[Scenes], Trace]


@runtime_checkable
class SupportsFaultAttribution(Protocol):
    """A system that can be run again with some of its parts made ideal."""

    def references(self) -> Mapping[str, System]:
        """Maps a blame to a system. A failure gets the first blame whose system passes, else `unavoidable`."""


@runtime_checkable
class SupportsPerceptionLimits(Protocol):
    """A `SupportsFaultAttribution` system that can also run with the best perception that its sensor allows."""

    @property
    def default_blame(self) -> str:
        """The blame that a search seeks unless the user names one: `perception`, or `any`."""

    def get_perception_limits(self) -> Sequence[tuple[str, System]]:
        """Return pairs of a blame and a system whose perception is exact but for a limit that no model can beat.

        A failure that `references` blames on `perception` gets the blame of the first of these that fails too.
        """


@runtime_checkable
class SupportsEarlyTermination(Protocol):
    """A system that advances step by step, and so can stop an episode whose outcome is settled."""

    def watching(self, rulebook: Rulebook) -> System: ...


@runtime_checkable
class SupportsDiagnosis(Protocol):
    """A system that can say what its perception got wrong, at some extra cost."""

    def diagnosing(self) -> System:
        """The same system, whose traces also hold `"diagnosis"`: for each episode None, or a dictionary with `kind`
        (`missed`, `late`, `misjudged` or `phantom`), `time` in seconds, and `text`, a sentence for the user."""


@runtime_checkable
class SupportsPreflight(Protocol):
    """A system that can detect an invalid configuration before a search starts.

    It may set `has_preflight` to False if it has nothing to check.
    """

    def preflight(self, space: Space) -> None:
        """Raise a FalsifierError if the system cannot run the scenes of `space`."""


@runtime_checkable
class SupportsWarmUp(Protocol):
    """A system whose first episode is slow. A worker plays one before its timeout applies."""

    def compile_kernels(self, scenes: Scenes) -> None:
        """Do the part of that work that may take minutes, with no code of the user's model or controller."""


@runtime_checkable
class HasPreferredBatchSize(Protocol):
    """A system that is efficient only on large batches, such as one on a GPU."""

    @property
    def preferred_batch_size(self) -> int: ...
