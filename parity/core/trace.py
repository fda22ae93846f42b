"""The trace file: what one target computed. docs/checking.md describes the format."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import lru_cache
from typing import Any, Protocol

import h5py
import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.core.memory import require_memory
from bert_parity.fixtures.formats.safe_hdf5 import (
    check_format,
    dataset_of,
    open_hdf5,
    read_numbers,
    text_attribute,
)
from bert_parity.fixtures.model.precision import BFLOAT16, Quantisation
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, Key

FORMAT = "bert-parity trace"
VERSION = 2

# Before a run's name: the same run with the model's dropout forced off.
STILL = "still-"
# Before a number: the run in which only that many layers have their weights.
STAGE = "stage-"
# Before a scenario's name.
SCENARIO = "scenario-"
# Before the name of a group of a module's results, which may hold bits as well as numbers.
MODULE = "module-"
# Before a run's name: what the model returned besides its hidden states, whole. They come too, and the mask.
RETURNED, HIDDEN, MASK = "returned-", "hidden_states", "mask"
# A tensor's padded rows, kept for the replay of mask faults and never compared.
PADDING = "input.padding"

SAMPLE = 4096  # Elements of a parameter's gradient that a scenario keeps.
# Up to this many, all initial values go into the trace; beyond it, only those that look unused.
FEW_PARAMETERS = 2**21


@dataclass(frozen=True)
class ScenarioRun:
    """How a scenario ended.

    Attributes:
        raised, wrong_shape: The model's error; or what it returned in place of its output.
        changed: The caller's tensors that were not the same afterwards.
        dropout: The rate of the masks that the oracle must draw.
    """

    raised: str = ""
    wrong_shape: str = ""
    changed: list[str] = field(default_factory=list)
    dropout: float = 0.0


@dataclass
class Header:
    """What is known of a trace besides its tensors.

    Attributes:
        fused: The model runs on the shared kernels.
        repeatable: A second forward pass, with the framework's dropout off, gave the same bits.
        uncertain: Tensors taken from modules of the user's own, which may mean something else there.
        embedded: For a whole model, the tables that it looks up and the ids that it was given.
        extra_parameters: Those of a variant of BERT that have no canonical name.
        scenarios: Those that were run, by name.
        changed: As in `ScenarioRun`, for the fixture's own batch.
        own_dropout: It draws its own masks. It has dropout trials, and its other runs are in evaluation mode.
        missing_weights: Those of the fixture's own that a whole model has no parameter for.
        own_weights: Some of its parameters kept the values that it was built with.
        unjudged: What it returns that was not even recorded.
        modules: The model's own names for its parts, under "1", "1.query", "pooler" and the like.
        quantisation: The fields of a quantised model's `Quantisation`.
        details: Whatever else the workload's own recorder has to tell, as JSON.
    """

    target: str
    fixture_hash: str
    dtype: str
    dropout: float | None = None
    seed: int = 0
    forward_only: bool = False
    framework: str = ""
    backend: str = ""
    device: str = ""
    tf32: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    fused: bool = False
    repeatable: bool = True
    uncertain: list[str] = field(default_factory=list)
    embedded: dict[str, bool] = field(default_factory=dict)
    extra_parameters: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    scenarios: dict[str, ScenarioRun] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    missing_weights: list[str] = field(default_factory=list)
    own_weights: bool = False
    own_dropout: bool = False
    unjudged: list[str] = field(default_factory=list)
    quantisation: dict[str, Any] = field(default_factory=dict)


class Tensors(Protocol):
    """A trace, in a file or in memory."""

    header: Header

    def keys(self, case: str) -> set[Key]: ...
    def read(self, case: str, key: Key) -> np.ndarray: ...


class TraceWriter:
    """Stores each tensor as it arrives, so that none waits in memory.

    A scenario's samples of gradients are small and many, and HDF5 is slow to make a dataset. They share one.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = h5py.File(path, "w")
        self._file.create_group("tensors")
        self.written: set[tuple[str, Key]] = set()
        self._samples: dict[str, dict[Key, np.ndarray]] = {}

    def write(self, case: str, key: Key, array: np.ndarray) -> None:
        self.discard(case, key)
        narrow = array.dtype == BFLOAT16.stored  # HDF5 has no such type.
        self._file[_path(case, key)] = array.view(np.uint16) if narrow else array
        self.written.add((case, key))

    def read(self, case: str, key: Key) -> np.ndarray:
        array = np.asarray(self._file[_path(case, key)][()])
        return array.view(BFLOAT16.stored) if array.dtype == np.uint16 else array

    def write_sample(self, case: str, key: Key, gradient: np.ndarray) -> None:
        self.discard(case, key)
        wide = np.float64 if gradient.dtype == np.float64 else np.float32
        self._samples.setdefault(case, {})[key] = sample_of(gradient).astype(wide)
        self.written.add((case, key))

    def discard(self, case: str, key: Key) -> None:
        if (case, key) in self.written:
            if self._samples.get(case, {}).pop(key, None) is None:
                del self._file[_path(case, key)]
            self.written.remove((case, key))

    def copy(self, case: str, source: Key, destination: Key) -> None:
        self._file[_path(case, destination)] = self._file[_path(case, source)]
        self.written.add((case, destination))

    def finish(self, header: Header) -> None:
        """Only this makes the file a trace, so a half-written one is never taken for whole."""
        for case, samples in self._samples.items():
            index = [[*key, array.shape] for key, array in samples.items()]
            self._file[f"samples/{case}/index"] = np.frombuffer(json.dumps(index).encode(), np.uint8)
            self._file[f"samples/{case}/values"] = np.concatenate(
                [np.empty(0, np.float32), *(array.reshape(-1) for array in samples.values())]
            )
        self._file.attrs.update(
            format=FORMAT, version=VERSION, header=json.dumps(asdict(header)), tensors=len(self.written)
        )

    def close(self) -> None:
        self._file.close()


class Trace:
    """A trace file, read one tensor at a time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        with open_hdf5(path) as file:
            check_format(file, FORMAT, VERSION)
            self.header = _parse_header(text_attribute(file, "header"), path)
            self._keys, self._samples = _index(file), _sample_index(file)
            for case, key in self._samples:
                self._keys.setdefault(case, set()).add(key)
            if sum(map(len, self._keys.values())) != file.attrs["tensors"]:
                raise InputError(f"{path}: some of its tensors are missing. Record it again.")
        self._file = h5py.File(path, "r")
        self._values = lru_cache(1)(lambda case: read_numbers(self._file, f"samples/{case}/values"))

    def keys(self, case: str) -> set[Key]:
        return self._keys.get(case, set())

    def read(self, case: str, key: Key) -> np.ndarray:
        try:
            if place := self._samples.get((case, key)):
                start, shape = place
                return self._values(case)[start : start + math.prod(shape)].reshape(shape)
            dataset = self._file[_path(case, key)]
            if dataset.size > 2**24:
                require_memory(dataset.nbytes, f"{self.path}: {key}")
            array = np.asarray(dataset[()])
        except (OSError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.path}: {key} is damaged ({first_line(error)}). Record it again."
            ) from error
        if array.dtype != np.uint16 and array.dtype.kind != "f" and not case.startswith(MODULE):
            raise InputError(f"{self.path}: {key} holds {array.dtype}. Record it again.")
        return array.view(BFLOAT16.stored) if array.dtype == np.uint16 else array

    def close(self) -> None:
        self._file.close()


@dataclass
class MemoryTrace:
    header: Header
    cases: Mapping[str, Mapping[Key, np.ndarray]]

    def keys(self, case: str) -> set[Key]:
        return set(self.cases.get(case, ()))

    def read(self, case: str, key: Key) -> np.ndarray:
        return self.cases[case][key]


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[TraceWriter]:
    with contextlib.closing(TraceWriter(path)) as writer:
        yield writer


def sample_of(gradient: Array) -> Array:
    """What a scenario keeps of a parameter's gradient: a stride of elements, over all rows and columns."""
    stride = -(-gradient.size // SAMPLE)
    while math.gcd(stride, gradient.size) > 1:
        stride += 1
    return gradient.reshape(-1)[::stride].copy() if stride > 1 else gradient


def layer_input(trace: Tensors, case: str, layer: int) -> np.ndarray | None:
    """What a layer was given, if the trace shows it."""
    return _first_of(trace, case, Key(layer, FORWARD, "input"), Key(layer - 1, FORWARD, "output"))


def layer_gradient(trace: Tensors, case: str, layer: int) -> np.ndarray | None:
    """The gradient that reached a layer's output, if the trace shows it."""
    return _first_of(trace, case, Key(layer, BACKWARD, "output"))


def _first_of(trace: Tensors, case: str, *keys: Key) -> np.ndarray | None:
    return next((trace.read(case, key) for key in keys if key in trace.keys(case)), None)


def _path(case: str, key: Key) -> str:
    return f"tensors/{case}/{key.layer}/{key.direction}/{key.name}"


def _index(file: h5py.File) -> dict[str, set[Key]]:
    keys: dict[str, set[Key]] = {}
    paths: list[bytes] = []
    group = file["tensors"]
    group.id.links.visit(paths.append)
    for parts in (path.decode(errors="replace").split("/") for path in paths):
        if len(parts) == 4 and parts[1].removeprefix("-").isdecimal() and parts[2] in (FORWARD, BACKWARD):
            keys.setdefault(parts[0], set()).add(Key(int(parts[1]), parts[2], parts[3]))
    return keys


def _sample_index(file: h5py.File) -> dict[tuple[str, Key], tuple[int, list[int]]]:
    """Where each sample starts among its scenario's values, and its shape."""
    places = {}
    for case, group in file.get("samples", {}).items():
        start = 0
        for layer, direction, name, shape in json.loads(read_numbers(group, "index").tobytes()):
            places[case, Key(int(layer), str(direction), str(name))] = start, shape
            start += math.prod(shape)
        if dataset_of(group, "values").shape != (start,):
            raise ValueError(f"the samples of {case} do not match their index")
    return places


def _check_types(found: object, example: object) -> None:
    for name, usual in vars(example).items():
        if not isinstance(getattr(found, name), (int, float, type(None)) if usual is None else type(usual)):
            raise TypeError(f"{name} is {getattr(found, name)!r}")


def _parse_header(text: str, path: str | os.PathLike[str]) -> Header:
    try:
        values: dict[str, Any] = json.loads(text)
        header = Header(**{item.name: values[item.name] for item in fields(Header) if item.name in values})
        _check_types(header, Header("", "", ""))
        header.scenarios = {name: ScenarioRun(**run) for name, run in values.get("scenarios", {}).items()}
        for run in header.scenarios.values():
            _check_types(run, ScenarioRun())
        if header.quantisation:
            _check_types(Quantisation(**header.quantisation), Quantisation(""))
        return header
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: its header is damaged ({first_line(error)}). Record it again.") from error
