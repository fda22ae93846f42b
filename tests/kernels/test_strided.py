import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.core.views import broadcast, narrow, permute, select


@pytest.mark.parametrize("width", [16, 13])
def test_copy_writes_a_view_and_nothing_around_it(rig, dtype, width):
    source, values = rig.normal(dtype, 2, 3, 5, 4, width)
    target, expected = rig.normal(dtype, 3, 2, 4, 9, width)
    ops.copy_into(rig.ctx, permute(source, 1, 0, 3, 2, 4), narrow(target, 3, 2, 5))
    expected[:, :, :, 2:7] = values.transpose(1, 0, 3, 2, 4)
    assert np.array_equal(rig.get(target), expected)


def test_copy_scales_transposes_and_broadcasts(rig, dtype):
    source, values = rig.normal(dtype, 3, 24, 1)
    target = rig.ctx.empty((16, 24), dtype)
    ops.copy_into(rig.ctx, broadcast(select(source, 1), (24, 16)), permute(target, 1, 0), 0.3)
    rig.assert_close(target, np.tile(values[1].T, (16, 1)) * 0.3)


@pytest.mark.parametrize("sizes", [(64, 64, 64), (70, 33, 129), (1, 1, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_batched_product(rig, dtype, sizes, transposed):
    rows, depth, columns = sizes
    axes = (0, 1, 3, 2) if transposed else (0, 1, 2, 3)
    a, left = rig.normal(dtype, *np.array([2, 3, rows, depth])[list(axes)].tolist())
    b, right = rig.normal(dtype, *np.array([2, 3, depth, columns])[list(axes)].tolist())
    out = rig.ctx.empty((2, rows, 3, columns), "float32" if transposed else dtype)
    ops.batched_product(rig.ctx, permute(a, *axes), permute(b, *axes), permute(out, 0, 2, 1, 3), 0.5)
    expected = 0.5 * left.transpose(axes) @ right.transpose(axes)
    rig.assert_close(out, expected.transpose(0, 2, 1, 3), roundings=2)


def test_views_and_shapes_are_checked(host_rig):
    x, _ = host_rig.normal("float32", 2, 2, 3, 4)
    with pytest.raises(IndexError):
        narrow(x, 2, 2, 2)
    with pytest.raises(ValueError, match="broadcast"):
        broadcast(x, (2, 2, 3, 8))
    with pytest.raises(ValueError, match="source has shape"):
        ops.copy_into(host_rig.ctx, permute(x, 0, 1, 3, 2), x)
    with pytest.raises(ValueError, match="right factor"):
        ops.batched_product(host_rig.ctx, x, x, x)
