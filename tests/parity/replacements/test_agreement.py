"""Every implementation against the oracle, at small sizes and at the ones that upstream tests."""

import pytest

from bert_parity.parity.replacements.apex import EncdecAttention, SelfAttention
from bert_parity.parity.replacements.ascend import NpuAttention
from bert_parity.parity.replacements.decoder import Decoder

TORCH = "torch-fused", "torch-stock"
SMALL = {
    "self": (SelfAttention(3, 9, 2, 16), 0.1),
    "self-norm-time": (SelfAttention(2, 70, 2, 8, "time", norm_add=True), 0.2),
    "self-separate-additive": (SelfAttention(3, 9, 3, 5, "additive", separate_qkv=True), None),
    "self-evaluation": (SelfAttention(1, 9, 2, 16, "none", bias=False, norm_add=True, evaluation=True), 0.1),
    "encdec-norm": (EncdecAttention(3, 9, 2, 64, norm_add=True, source_length=14), 0.1),
    "encdec-time": (EncdecAttention(2, 11, 2, 16, "time", bias=False, source_length=5), None),
    "npu": (NpuAttention(2, 9, 3, 12, source_length=13), 0.5),
    "npu-bare": (NpuAttention(2, 13, 2, 16, source_length=6, bias=False, float_softmax=False), None),
    "decoder": (Decoder(3, 7, 2, 16, layers=2, steps=5), None),
    "decoder-odd": (Decoder(1, 3, 3, 5, layers=1, steps=3), None),
}
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


# On a GPU each dtype and head size compiles kernels of its own, so the other dtypes get one case a module.
RUNS = [(case, dtype, "cpu") for case in SMALL for dtype in ("float32", "float16", "bfloat16")] + [
    pytest.param(case, dtype, "cuda", marks=pytest.mark.gpu)
    for case in SMALL
    for dtype in ("float16", *("float32", "bfloat16") * (case in ("encdec-norm", "npu", "decoder")))
]


@pytest.mark.parametrize(("case", "dtype", "device"), RUNS)
def test_pytorch(passes, case, dtype, device):
    pytest.importorskip("torch")
    subject, dropout = SMALL[case]
    passes(subject, *TORCH, dtype=dtype, dropout=dropout, device=device)


@pytest.mark.paddle
@pytest.mark.parametrize("case", SMALL)
def test_paddle(passes, case):
    pytest.importorskip("paddle")
    passes(SMALL[case][0], "paddle-fused", "paddle-stock", dropout=SMALL[case][1])


@pytest.mark.paddle
@DEVICES
@pytest.mark.parametrize("case", ["self", "encdec-norm", "npu", "decoder"])
def test_paddle_gives_pytorchs_bits(passes, case, device):
    pytest.importorskip("torch")
    pytest.importorskip("paddle")
    subject, dropout = SMALL[case]
    outcome = passes(subject, "torch-fused", "paddle-fused", dtype="float16", dropout=dropout, device=device)
    assert outcome.pairs[0].bitwise


UPSTREAM = {
    "encdec-80": (EncdecAttention(10, 80, 16, 64, "none", bias=False, norm_add=True), None),
    **{
        f"{kind.name}-{norm_add}-{evaluation}": (
            kind(5, 64, 16, 64, "none", False, norm_add, evaluation),
            0.1,
        )
        for kind in (SelfAttention, EncdecAttention)
        for norm_add in (False, True)
        for evaluation in (False, True)
    },
    "npu-64": (NpuAttention(8, 64, 16, 64), 0.5),
    "npu-unequal": (NpuAttention(8, 50, 16, 64, source_length=77), 0.5),
    "decoder-32": (Decoder(8, 32, 8, 64, layers=6, steps=34), None),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", UPSTREAM)
def test_upstreams_sizes(passes, case):
    pytest.importorskip("torch")
    subject, dropout = UPSTREAM[case]
    passes(subject, *TORCH, dtype="float16", dropout=dropout, device="cuda", seed=1)
