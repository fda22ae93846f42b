"""A rig that runs the ops on each back end, in memory that is full of NaN and fenced by guard bands."""

import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.backends import use_backend
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import FLOAT_DTYPES, NUMPY_DTYPES, Buffer
from bert_parity.kernels.core.dropout import hidden_keep, keep_scale

GUARD = 4096
POISON = 0xFF  # NaN in every float dtype, and -1 in every integer one

# Half a unit in the last place. float32 also pays for its sums, which half precision accumulates wider.
NOISE = {"float32": 8 * 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


class Rig:
    def __init__(self, on_gpu):
        self.xp = pytest.importorskip("cupy") if on_gpu else np
        self.on_gpu = on_gpu
        self.ctx = Context(self.allocate, 0 if on_gpu else None)
        self.random = np.random.default_rng(0)
        self.blocks = []

    def allocate(self, shape, dtype):
        buffer = Buffer(0, shape, dtype, device=self.ctx.device)
        block = buffer.owner = self.xp.full(buffer.span + 2 * GUARD, POISON, np.uint8)
        buffer.pointer = (block.data.ptr if self.on_gpu else block.ctypes.data) + GUARD
        self.blocks.append(block)
        return buffer

    def put(self, values, dtype=None):
        values = np.asarray(values)
        return self.ctx.upload(values.astype(NUMPY_DTYPES[dtype]) if dtype else values)

    def get(self, buffer):
        return self.ctx.download(buffer).astype(np.float64)

    def bits(self, buffer):
        return self.ctx.download(buffer).tobytes()

    def normal(self, dtype, *shape, scale=1.0):
        """A random buffer, and its exact values in float64."""
        buffer = self.put(self.random.standard_normal(shape, np.float32) * np.float32(scale), dtype)
        return buffer, self.get(buffer)

    def plan(self, lengths, spare=0):
        offsets = self.put(np.cumsum([0, *lengths]), "int32")
        return ops.plan_sequences(self.ctx, offsets, sum(lengths) + spare)

    def assert_close(self, buffer, expected, roundings=1, dtype=None, floor=0.0):
        """Overall and in every element, the error is what so many roundings to the dtype explain."""
        actual = self.get(buffer) if isinstance(buffer, Buffer) else buffer
        assert actual.shape == expected.shape
        assert np.isfinite(actual).all()
        if not expected.size:
            return
        noise, error = roundings * NOISE[dtype or buffer.dtype], np.abs(actual - expected)
        typical = max(np.sqrt(np.mean(expected**2)), floor)
        assert np.sqrt(np.mean(error**2)) <= noise * typical
        assert (error <= noise * (2 * np.abs(expected) + 8 * typical)).all(), np.argwhere(
            error == error.max()
        )

    def assert_guards_whole(self):
        for block in self.blocks:
            assert (block[:GUARD] == POISON).all() and (block[-GUARD:] == POISON).all()


def run_rig(backend):
    with use_backend("auto" if backend == "numpy" else backend):
        rig = Rig(backend != "numpy")
        yield rig
    rig.assert_guards_whole()


CUDA = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-portable")]


@pytest.fixture(params=["numpy", *CUDA])
def rig(request):
    yield from run_rig(request.param)


@pytest.fixture(params=CUDA)
def gpu_rig(request):
    yield from run_rig(request.param)


@pytest.fixture(params=["numpy", CUDA[0]])
def float8_rig(request):
    for rig in run_rig(request.param):
        if rig.on_gpu and not rig.ctx.queue.hopper:
            pytest.skip("needs a Hopper card")
        yield rig


@pytest.fixture
def open_rig():
    return run_rig


@pytest.fixture
def host_rig():
    yield from run_rig("numpy")


@pytest.fixture(params=FLOAT_DTYPES)
def dtype(request):
    return request.param


@pytest.fixture
def row_factors():
    """Dropout's factor on each element of packed rows."""

    def factors(key, site, rate, lengths, width):
        keep = [hidden_keep(key, site, rate, index, length, width) for index, length in enumerate(lengths)]
        return np.concatenate(keep) * keep_scale(rate)

    return factors
