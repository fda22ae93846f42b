"""How a benchmark is declared. A suite is a function that returns cases, with a row in suites.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

OURS = "ours"
"""Contenders whose names start with this are not peers."""
FLOAT8 = f"{OURS}, float8"
"""Ours in FP8, whatever dtype the other contenders of its case compute in."""
FLOOR = "floor"
"""Contenders whose names start with this do only a part of the work, so they are not peers either."""


@dataclass(frozen=True)
class Goal:
    """A row of the table: the lowest median among `against` (default: all peers), over that of `ours`.

    `target` is the ratio to reach; None just reports it. With a `limit` there is no ratio: the median of
    `ours` must stay below it. With `least` it must reach that.
    """

    row: str
    target: float | None = None
    ours: str = OURS
    against: tuple[str, ...] | None = None
    limit: float | None = None
    least: float | None = None


@dataclass
class Case:
    """Contenders that do the same work on the same data, and are measured in turns.

    Attributes:
        contenders: Each does one step. All are called once beforehand, while other suites prepare too.
        verify: Raises unless the contenders' results agree with the oracle. It runs before any timing.
            None where the suite has done so while it was set up.
        measure: "eager" times calls with CUDA events, so the host's share counts where it is the limit.
            "graph" times replays of a CUDA graph of the calls. Under "own", a contender is called only in
            the case's turn, and returns its own figures, in `unit`.
        slow: Contenders of which one call is a whole sample. A case that has any gets fewer rounds.
        unavailable: Peers that could not be set up, and why.
    """

    workload: str
    dtype: str
    goals: Sequence[Goal]
    contenders: dict[str, Callable[[], Any]]
    verify: Callable[[], None] | None
    measure: Literal["eager", "graph", "own"] = "eager"
    unit: str = "ms"
    unavailable: dict[str, str] = field(default_factory=dict)
    slow: tuple[str, ...] = ()


def is_peer(name: str) -> bool:
    return not name.startswith((OURS, FLOOR))


def reason(error: Exception) -> str:
    """Why a peer is unavailable, in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
