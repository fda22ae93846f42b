"""Bad arguments raise a Python error before any kernel runs."""

from dataclasses import replace

import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.backends import backend_name, cuda_problem, use_backend
from bert_parity.kernels.core.buffer import Heads, split_heads
from bert_parity.kernels.core.dropout import Dropout


def zeros(rig, *shape, dtype="float16"):
    return rig.put(np.zeros(shape), dtype)


def attend(rig, width=96, rows=5, **options):
    return ops.attention(rig.ctx, *split_heads(zeros(rig, rows, width), 2, 3), rig.plan([2, 3]), **options)


def project(rig, x=None, **options):
    return ops.linear(rig.ctx, x or zeros(rig, 4, 8), zeros(rig, 16, 8), **options)


REFUSALS = {
    "weight has shape": lambda r: project(r, zeros(r, 4, 9)),
    "weight is float16": lambda r: project(r, zeros(r, 4, 8, dtype="float32")),
    "input is int32": lambda r: project(r, zeros(r, 4, 8, dtype="int32")),
    "expected a matrix": lambda r: project(r, zeros(r, 2, 2, 8)),
    "not contiguous": lambda r: project(r, replace(zeros(r, 4, 8), strides=(1, 4))),
    "on CUDA device 7": lambda r: project(r, replace(zeros(r, 4, 8), device=7)),
    "bias has shape": lambda r: project(r, bias=zeros(r, 8)),
    "residual has shape": lambda r: project(r, residual=zeros(r, 3, 16)),
    "unknown activation": lambda r: project(r, activation="gelu"),
    "between 0 and 1": lambda r: project(r, dropout=Dropout(float("nan"), 1)),
    "one int64": lambda r: project(r, dropout=Dropout(0.1, zeros(r, 1, dtype="int32"))),
    "planned for 9 rows": lambda r: project(r, dropout=Dropout(0.1, 1, 0, r.plan([9]))),
    "input has shape": lambda r: ops.linear_weight_gradient(r.ctx, zeros(r, 4, 8), zeros(r, 5, 8)),
    "gain has shape": lambda r: ops.layer_norm(r.ctx, zeros(r, 4, 8), zeros(r, 7), zeros(r, 8), 1e-5),
    "at most 8192": lambda r: ops.layer_norm(r.ctx, zeros(r, 1, 8200), zeros(r, 8200), zeros(r, 8200), 1e-5),
    "cannot split": lambda r: attend(r, width=100),
    "at most 128": lambda r: attend(r, width=6 * 136),
    "query has shape": lambda r: attend(r, rows=4),
    "mask has shape": lambda r: attend(r, mask=zeros(r, 3, 1, 3, 3, dtype="float32")),
    "too small": lambda r: attend(r, mask=zeros(r, 1, 1, 0, 3, dtype="float32")),
    "key sequences": lambda r: attend(r, keys=r.plan([5])),
    "must be positive": lambda r: attend(r, scale=0.0),
    "do not fit": lambda r: ops.attention(r.ctx, *[Heads(zeros(r, 5, 32), 2, 16, 8, 16)] * 3, r.plan([5])),
    "batch \\+ 1 integers": lambda r: ops.plan_sequences(r.ctx, zeros(r, 3), 4),
    "cannot take 5 rows": lambda r: ops.gather_rows(r.ctx, zeros(r, 4, 8), zeros(r, 4, dtype="int32"), 5),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(rig, message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message](rig)


@pytest.mark.parametrize("offsets", [[1, 3], [0, 3, 2], [0, 5]])
def test_bad_offsets_on_the_host(host_rig, offsets):
    with pytest.raises(ValueError, match="must rise from 0"):
        ops.plan_sequences(host_rig.ctx, host_rig.put(offsets, "int64"), 4)


def test_misaligned_memory_is_refused_until_converted(gpu_rig):
    whole = zeros(gpu_rig, 5, 8)
    shifted = replace(whole, pointer=whole.pointer + 2, shape=(4, 8))
    with pytest.raises(ValueError, match="not aligned"):
        project(gpu_rig, shifted)
    assert not gpu_rig.get(project(gpu_rig, ops.convert(gpu_rig.ctx, shifted, "float16"))[0]).any()


def test_asking_for_cuda_never_gives_numpy():
    with use_backend("cuda"):
        if cuda_problem():
            with pytest.raises(RuntimeError, match="cannot run"):
                backend_name(None)
        else:
            assert backend_name(None) in ("cuda-hopper-staged", "cuda-portable-staged")
    with pytest.raises(ValueError, match="unknown back end"), use_backend("gpu"):
        pass
