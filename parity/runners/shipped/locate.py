"""Finding an encoder's tensors in a graph by their values, since names do not survive export or fusion.

The landmarks are some rows of each tensor as the reference computes it. A wrong layer spoils the rest,
so the search goes a layer at a time, and feeds each the reference's input.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bert_parity.parity.core.comparison import relative_error
from bert_parity.parity.core.landmarks import sample_rows
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.runners.rows import Arrangement, Arrangements
from bert_parity.parity.runners.shipped.program import Arrays, Graph, ancestors

_AT_ONCE = 256  # Tensors in memory while their shapes are learnt.
_SIDE_BY_SIDE = 3  # One tensor may hold up to so many of ours: Q, K and V.
_RELATED = 0.5  # Further off than this, a tensor is not even a wrong version of a landmark.
# In a right layer, what is this much less exact than the output is some other quantity, such as a product
# that still lacks a very small bias.
_INNER_SLACK = 4


@dataclass(frozen=True)
class Place:
    """Where one of our tensors is: these columns of a tensor of the graph, whose rows are arranged so."""

    tensor: str
    shape: tuple[int, ...]
    dtype: np.dtype
    arrangement: Arrangement
    columns: slice

    def rows(self, array: np.ndarray) -> np.ndarray:
        return self.arrangement.real(array)[:, self.columns]

    def filled(self, padded: np.ndarray) -> dict[str, np.ndarray]:
        """A [B, S, H] array, to be fed here."""
        return {self.tensor: self.arrangement.spread(padded.astype(self.dtype), self.shape)}


class Match(NamedTuple):
    error: float  # Relative to the landmark's root mean square.
    place: Place


class Landmarks(NamedTuple):
    """
    Attributes:
        tolerance: The relative error within which a tensor is taken for its landmark.
        input_of: A layer's whole input, [B, S, H], as the reference has it.
    """

    rows: Mapping[Key, np.ndarray]
    tolerance: float
    input_of: Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Layout:
    """
    Attributes:
        edges: Each layer's input, and then the last one's output. It stops where no more were found.
        inner: The tensors inside the layers.
        right: For each edge, whether the part before it gives the reference's values.
    """

    edges: Sequence[Place] = ()
    inner: Mapping[Key, Place] = field(default_factory=dict)
    right: Sequence[bool] = ()


def places(name: str, array: np.ndarray, width: int, arrangements: Arrangements) -> Iterator[Place]:
    """Every way to read a tensor as one row of this width for each token."""
    parts, spare = divmod(array.shape[-1], width) if array.ndim > 1 else (0, 0)
    for arrangement in arrangements.candidates(array.shape) if parts <= _SIDE_BY_SIDE and not spare else ():
        for part in range(parts):
            yield Place(name, array.shape, array.dtype, arrangement, slice(part * width, (part + 1) * width))


class Search:
    """
    Args:
        end: The output that the layers lead to.
    """

    def __init__(
        self, graph: Graph, arrays: Arrays, mask: np.ndarray, landmarks: Landmarks, end: str
    ) -> None:
        self._graph, self._arrays, self._landmarks = graph, arrays, landmarks
        self._arrangements = Arrangements(mask)
        self._depth = max(key.layer for key in landmarks.rows if key.name == "output") + 1
        self._width = landmarks.rows[Key(0, FORWARD, "input")].shape[1]
        useful = ancestors(graph.reads, [end])
        self._names = [name for name in graph.reads if name in useful and name not in graph.private]
        self._widths = self._token_widths()
        self._position = {name: index for index, name in enumerate([*arrays, *self._names])}
        self._cuts, self._forks = _cuts(graph, self._widths, self._width, end)

    def nearest_cut(self, key: Key) -> Match | None:
        """With nothing fed."""
        seen = self._graph.tensors(
            self._arrays, [name for name in self._cuts if name not in self._arrays], {}
        )
        return next(iter(self._matches(key, seen, self._cuts)), None)

    def layout(self, is_wrong: bool, has_final_norm: bool) -> Layout:
        """Unless the model's result `is_wrong`, nothing is taken for a layer's edge without proof."""
        edges: list[Match] = []
        layers: list[dict[Key, Match]] = []
        seen: Arrays = self._after(None, {})
        for layer in range(self._depth):
            if not (found := self._input(layer, seen, edges[-1].place.tensor if edges else None, is_wrong)):
                break
            edge, after = found
            layers += [self._within(seen, edge, layer - 1)] if edges else []
            edges.append(edge)
            seen = after
        else:
            last = self._last_output(seen, edges[-1].place.tensor, has_final_norm)
            if last and (is_wrong or last.error <= self._landmarks.tolerance):
                layers.append(self._within(seen, last, self._depth - 1))
                edges.append(last)
        right = [edge.error <= self._landmarks.tolerance for edge in edges]
        return Layout([edge.place for edge in edges], self._inner(layers, edges[1:]), right)

    def _token_widths(self) -> dict[str, int]:
        """The width of each tensor that has a row for each token."""
        shapes = {name: array.shape for name, array in self._arrays.items() if array.ndim == 3}
        for start in range(0, len(self._names), _AT_ONCE):
            found = self._graph.tensors(self._arrays, self._names[start : start + _AT_ONCE], {})
            shapes |= {name: array.shape for name, array in found.items()}
        return {name: shape[-1] for name, shape in shapes.items() if self._arrangements.candidates(shape)}

    def _after(self, start: str | None, fed: Arrays) -> dict[str, np.ndarray]:
        """The tensors of somewhat more than a layer from `start` on."""
        forks = self._later(self._forks, start)[: 2 * -(-len(self._forks) // self._depth) + 2]
        names = [name for name in self._later(self._names, start) if name in self._widths]
        wanted = [name for name in names if forks and self._position[name] <= self._position[forks[-1]]]
        given = {} if start else self._arrays
        return {**given, **self._graph.tensors(self._arrays, wanted, fed)} if wanted else dict(given)

    def _later(self, names: Sequence[str], start: str | None) -> list[str]:
        return [name for name in names if start is None or self._position[name] > self._position[start]]

    def _matches(self, key: Key, seen: Arrays, names: Sequence[str]) -> list[Match]:
        """The nearest first, and of equals the latest."""
        landmark = self._landmarks.rows[key]
        found = [
            Match(relative_error(sample_rows(place.rows(seen[name])), landmark), place)
            for name in reversed(names)
            if name in seen
            for place in places(name, seen[name], landmark.shape[1], self._arrangements)
        ]
        return sorted(found, key=lambda match: match.error)

    def _input(
        self, layer: int, seen: Arrays, start: str | None, is_wrong: bool
    ) -> tuple[Match, Arrays] | None:
        """The layer's input, and what follows when it is fed.

        A wrong input cannot be known by its value. It is the tensor that makes the layer right, when fed.
        """
        tolerance, forks = self._landmarks.tolerance, self._later(self._forks, start)
        candidates = self._matches(Key(layer, FORWARD, "input"), seen, forks)
        if is_right := bool(candidates) and candidates[0].error <= tolerance:
            # A stray step may still lie between it and the layer.
            following = self._later(forks, candidates[0].place.tensor)[:1]
            candidates = [candidates[0], *(item for item in candidates if item.place.tensor in following)]
        elif start and forks:
            # Failing proof, the layers that are left are taken to have equally many blocks.
            blocks, spare = divmod(len(forks), self._depth - layer + 1)
            candidates.sort(key=lambda item: bool(spare) or item.place.tensor != forks[blocks - 1])
        nearest = None
        for candidate in candidates:
            after = self._after(
                candidate.place.tensor, candidate.place.filled(self._landmarks.input_of(layer))
            )
            nearest = nearest or (candidate, after)
            for key in self._keys(layer):
                if any(match.error <= tolerance for match in self._matches(key, after, list(after))[:1]):
                    return candidate, after
        return nearest if is_right or is_wrong else None

    def _last_output(self, seen: Arrays, start: str, has_final_norm: bool) -> Match | None:
        key = Key(self._depth - 1, FORWARD, "output")
        found = self._matches(key, seen, self._later(self._cuts, start))
        if found and found[0].error <= self._landmarks.tolerance:
            return found[0]
        if not has_final_norm:  # Or it would be a step before the last.
            found = self._matches(key, seen, self._later(self._forks, start))
            found = [match for match in found if match.place.tensor in self._graph.outputs.values()] or found
        return found[0] if found else None

    def _keys(self, layer: int) -> list[Key]:
        keys = (key for key in self._landmarks.rows if key.layer == layer)
        return sorted(
            (key for key in keys if key.name not in ("input", "encoder.output")), key=lambda key: key.order
        )

    def _within(self, seen: Arrays, end: Match, layer: int) -> dict[Key, Match]:
        """The nearest tensor to each landmark inside a layer."""
        names = [name for name in seen if self._position[name] < self._position[end.place.tensor]]
        keys = [key for key in self._keys(layer) if key.name != "output"]
        return {key: match for key in keys for match in self._matches(key, seen, names)[:1]}

    def _inner(self, layers: Sequence[Mapping[Key, Match]], outputs: Sequence[Match]) -> dict[Key, Place]:
        """Those that are right, and a wrong layer's first that is wrong, if other layers show its like."""
        tolerance, inner = self._landmarks.tolerance, dict[Key, Place]()
        for matches, output in zip(layers, outputs, strict=True):
            limit = min(tolerance, _INNER_SLACK * output.error + float(np.finfo(np.float32).eps))
            inner |= {key: match.place for key, match in matches.items() if match.error <= limit}
        shown, taken = (
            {key.name for key in inner},
            {(item.tensor, item.columns.start) for item in inner.values()},
        )
        for matches, output in zip(layers, outputs, strict=True):
            wrong = (item for item in matches.items() if item[0] not in inner and item[0].name in shown)
            for key, (error, place) in wrong if output.error > tolerance else ():
                if error < _RELATED and (place.tensor, place.columns.start) not in taken:
                    inner[key] = place
                    break
        return inner


def _cuts(graph: Graph, widths: Mapping[str, int], width: int, end: str) -> tuple[list[str], list[str]]:
    """The tensors of the model's width through which all of its data pass, and those at which a block starts.

    The first are the dominators of `end`. A block starts where a straight line of them ends.
    """
    dominators: dict[str, tuple[str, ...]] = {}
    sources: dict[str, set[str]] = {}
    for name in (*(name for name in widths if name not in graph.reads), *graph.reads):
        sources[name] = {source for source in graph.reads.get(name, ()) if source in dominators}
        if chains := [dominators[source] for source in sources[name]]:
            shared = set(chains[0]).intersection(*chains[1:])
            dominators[name] = (*(item for item in chains[0] if item in shared), name)
        elif widths.get(name) == width:
            dominators[name] = (name,)
    chain = dominators.get(end, ())
    cuts, forks, latest = [], [], None
    for name, following in zip(chain, (*chain[1:], None), strict=False):
        if widths.get(name) == width:
            cuts.append(latest := name)
        if latest and (following is None or sources[following] != {name}):
            forks.append(latest)
            latest = None
    return cuts, forks
