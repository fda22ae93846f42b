import numpy as np
import pytest

from bert_parity.kernels import ops
from bert_parity.kernels.core import keep_bits
from bert_parity.kernels.core.dropout import Dropout, attention_keep, keep_scale
from bert_parity.kernels.core.views import narrow, permute, select

KEY = 0x1234_5678_9ABC_DEF1
SHAPE = (2, 3, 5, 37)


def test_hiding_mask_hides_every_non_zero(rig):
    flags = np.array([[0, 1, -3], [2**40, 0, 0]])
    out = ops.hiding_mask(rig.ctx, permute(rig.put(flags), 1, 0))
    assert np.array_equal(rig.get(out), np.where(flags.T, -np.inf, 0))


def test_attention_factors_are_the_attention_kernels_bits(rig):
    out = ops.attention_factors(rig.ctx, 3, 35, 70, Dropout(0.25, rig.put([KEY], "int64"), 4))
    expected = attention_keep(KEY, 4, 0.25, 0, 3, 35, 70) * np.float32(keep_scale(0.25))
    assert np.array_equal(rig.get(out), expected)
    assert (rig.get(ops.attention_factors(rig.ctx, 2, 3, 70, None)) == 1).all()


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_keep_bits_follow_their_definition(rig, rate):
    expected = keep_bits.pack(keep_bits.draw_keep(KEY, rate, SHAPE))
    for key in (KEY, rig.put([KEY], "int64")):
        assert rig.bits(ops.draw_keep_bits(rig.ctx, SHAPE, rate, key)) == expected.tobytes()
    column = select(permute(rig.put(np.stack([~expected, expected], axis=1)), 1, 0), 1)
    assert rig.bits(ops.copy_keep_bits(rig.ctx, SHAPE, column)) == expected.tobytes()


def test_keep_bits_have_the_asked_rate_and_the_documented_order():
    keep = keep_bits.draw_keep(KEY, 0.1, (4, 4, 256, 256))
    assert abs(keep.mean() - 0.9) < 4 * 0.3 / 1024  # which the nearest of 256 levels, 0.8984, would miss
    assert len({matrix.tobytes() for matrix in keep.reshape(16, -1)}) == 16
    assert keep_bits.pack(np.array([1, 0, 0, 0, 0, 0, 1, 0, 0, 1], bool)).tolist() == [0x41, 0x02]


def test_softmax_dropout_and_its_gradient(rig, dtype):
    scores, values = rig.normal("float32", *SHAPE, scale=2)
    additive = rig.random.standard_normal((2, 1, 5, 40))
    additive[0, 0, 1], additive[1, 0, :, 30:] = -np.inf, -np.inf
    mask = rig.put(additive, dtype)
    keep = keep_bits.draw_keep(KEY, 0.5, SHAPE)
    bits = rig.put(keep_bits.pack(keep))
    probabilities, dropped = ops.softmax_dropout(
        rig.ctx, scores, narrow(mask, 3, 0, 37), bits, 2.0, ("float32", dtype)
    )
    powers = np.exp(values + rig.get(mask)[..., :37])
    expected = powers / np.maximum(powers.sum(axis=-1, keepdims=True), 1e-300)
    rig.assert_close(probabilities, expected, roundings=2)
    rig.assert_close(dropped, expected * keep * 2, roundings=2)
    assert not rig.get(probabilities)[0, :, 1].any()

    upstream, gradient = rig.normal("float32", *SHAPE)
    out = ops.softmax_dropout_gradient(rig.ctx, upstream, probabilities, bits, 2.0, dtype)
    gradient = gradient * keep * 2
    rig.assert_close(out, expected * (gradient - (expected * gradient).sum(-1, keepdims=True)), roundings=3)


def test_a_mask_of_the_wrong_size_or_dtype_is_refused(host_rig):
    with pytest.raises(ValueError, match=r"bits take \[139\]"):
        ops.copy_keep_bits(host_rig.ctx, SHAPE, host_rig.put(np.zeros(138, np.uint8)))
    with pytest.raises(TypeError, match="uint8"):
        ops.copy_keep_bits(host_rig.ctx, SHAPE, host_rig.put(np.zeros(139, bool)))
