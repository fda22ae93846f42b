"""Replay needs a CUDA device. Without one it runs on a pretend card, whose kernels are the NumPy ones.

On that card host tensors count as device 0, and each op is one launch, whose struct holds the op's addresses
and dropout. So dry runs, scripts, block layouts, graphs and the frameworks' nodes are all the real ones.
"""

import ctypes
import dataclasses
import functools
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from bert_parity.encoders.core import parameters
from bert_parity.encoders.model import forecast, passes
from bert_parity.kernels import context, replay, workspace
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.cuda.launch import graph, runtime, script
from bert_parity.kernels.cuda.launch.arguments import DROPOUT, pack_dropout

CAPTURE_STREAM = 1


def rebuilt(value, on_buffer, on_dropout):
    """`value`, with each buffer and dropout in it replaced."""
    again = functools.partial(rebuilt, on_buffer=on_buffer, on_dropout=on_dropout)
    if isinstance(value, Buffer):
        return on_buffer(value)
    if isinstance(value, Dropout):
        return dataclasses.replace(on_dropout(value), sequences=again(value.sequences))
    if dataclasses.is_dataclass(value):
        return type(value)(*(again(getattr(value, field.name)) for field in dataclasses.fields(value)))
    if isinstance(value, dict):
        return {name: again(item) for name, item in value.items()}
    return tuple(map(again, value)) if isinstance(value, tuple) else value


class PretendCard:
    def __init__(self):
        self.calls, self.captured = [], []

    def queue_op(self, ctx, on_host, on_cuda, *inputs, **outputs):
        fields = [len(self.calls).to_bytes(8, "little")]

        def note_buffer(buffer):
            fields.append(buffer.pointer.to_bytes(8, "little"))
            return Buffer(0, buffer.shape, buffer.dtype, strides=buffer.strides)

        def note_dropout(dropout):
            fields.append(bytes(pack_dropout(dropout)))
            return Dropout(dropout.probability, 0)

        self.calls.append((on_host, rebuilt((inputs, outputs), note_buffer, note_dropout)))
        ctx.queue.launch(runtime.Kernel(None, on_host.__name__, 1), 1, b"".join(fields))

    def launch(self, blocks, packed, stream):
        if stream == CAPTURE_STREAM:
            return self.captured.append(packed)
        rest = memoryview(packed)

        def take(size):
            nonlocal rest
            field, rest = rest[:size], rest[size:]
            return field

        def read_buffer(buffer):
            return dataclasses.replace(buffer, pointer=int.from_bytes(take(8), "little"))

        def read_dropout(dropout):
            given = DROPOUT.from_buffer_copy(take(ctypes.sizeof(DROPOUT)))
            key = Buffer(given.key_pointer, (1,), "int64") if given.key_pointer else given.key
            return Dropout(dropout.probability, key, given.site)

        on_host, arguments = self.calls[int.from_bytes(take(8), "little")]
        inputs, outputs = rebuilt(arguments, read_buffer, read_dropout)
        with np.errstate(all="ignore"):
            on_host(*inputs, **outputs)

    def capture(self, device, launch_on):
        launch_on(CAPTURE_STREAM)
        launches, self.captured = self.captured, []
        return graph.Graph(SimpleNamespace(launch=lambda _: [self.launch(1, x, 0) for x in launches]), device)


def pretend_readback(device, count):
    numbers = np.full(count, -1, np.int32)
    buffer = dataclasses.replace(Buffer.of(numbers), device=device)
    return SimpleNamespace(buffer=buffer, mark=lambda stream: None, read=numbers.tolist)


def forget():
    plans = replay._slot, passes.passes_for, forecast.forecast_for
    for cache in (*plans, parameters._slot, workspace._workspace, script._visits):
        cache.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(memory)` puts a framework's host tensors on the pretend card."""

    def install(memory):
        getattr(memory, "_recent_groups", []).clear()
        card, host_allocator = PretendCard(), memory._allocator(None)

        def poisoned(shape, dtype):
            buffer = host_allocator(shape, dtype)
            ctypes.memset(buffer.pointer, 0xFF, buffer.span)
            return buffer

        monkeypatch.setattr(memory, "Buffer", lambda *fields: Buffer(*fields[:4], 0, *fields[5:]))
        monkeypatch.setattr(memory, "_allocator", lambda device: poisoned)
        monkeypatch.setattr(memory, "stream_on", lambda device: 0)
        monkeypatch.setattr(memory, "current_device", lambda: 0, raising=False)
        monkeypatch.setattr(context, "backend_name", lambda _: "cuda-portable")
        monkeypatch.setattr(
            context.Context, "run", lambda *given, **outputs: card.queue_op(*given, **outputs)
        )
        monkeypatch.setattr(runtime, "card", lambda _: runtime.Card(80, 108))
        monkeypatch.setattr(runtime, "_launcher", lambda *_: card.launch)
        monkeypatch.setattr(runtime, "load_kernels", lambda *_: None)
        monkeypatch.setattr(
            runtime.Queue, "copy", lambda _, to, x: ctypes.memmove(to.pointer, x.pointer, x.span)
        )
        monkeypatch.setattr(workspace, "Readback", pretend_readback)
        monkeypatch.setattr(graph, "capture", card.capture)
        monkeypatch.setattr(graph, "cupy_stream", lambda *_: None)
        for module in (runtime, graph):
            monkeypatch.setattr(module, "on_device", lambda _: nullcontext())

    forget()
    yield install
    forget()


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one with each launch of a graph."""
    launches, launch = [], graph.Graph.launch
    monkeypatch.setattr(graph.Graph, "launch", lambda *arguments: launches.append(launch(*arguments)))
    return launches


@pytest.fixture
def passes_run(monkeypatch):
    """A list that grows by one with each forward or backward pass of a whole body, from a graph or not."""
    passes_seen, run = [], script.Script.replay
    monkeypatch.setattr(script.Script, "replay", lambda *arguments: passes_seen.append(run(*arguments)))
    return passes_seen


@pytest.fixture
def waits(monkeypatch):
    """A list that grows by one whenever the host waits for all that it has queued."""
    seen, download = [], context.Context.download
    monkeypatch.setattr(context.Context, "download", lambda *given: seen.append(None) or download(*given))
    return seen


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, pretend):
    """PyTorch's name for where the tensors go."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    if request.param == "cuda":
        return "cuda" if torch.cuda.is_available() else pytest.skip("needs a CUDA build of PyTorch")
    from bert_parity.encoders.pytorch import memory

    pretend(memory)
    return "cpu"


@pytest.fixture
def same(request, close):
    """Bitwise equality. On the pretend card spare rows change BLAS's sums, so there it is closeness."""

    def check(actual, expected):
        assert len(actual) == len(expected) > 0
        for index, (first, second) in enumerate(zip(actual, expected, strict=True)):
            if first is None or second is None:
                assert first is second, index
            elif request.node.get_closest_marker("gpu") or not second.any():
                assert first.dtype == second.dtype and (first == second).all(), index
            else:
                close(first, second, str(first.dtype).removeprefix("torch."))

    return check
