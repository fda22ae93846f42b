"""The disk that a check needs."""

import pytest
from whole_ports import whole_port

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.parity import check
from bert_parity.parity.pipeline import encoder
from bert_parity.parity.runners.pool import Pool

pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("target", "dtype"), [("torch-stock", "bfloat16"), ("torch-fused", "float16"), (whole_port(), "float32")]
)
def test_the_estimate_bounds_what_is_written(monkeypatch, target, dtype):
    sizes, forget = {}, Pool.forget

    def measured(pool):
        sizes["used"] = sum(file.stat().st_size for file in pool.folder.iterdir())
        forget(pool)

    monkeypatch.setattr(Pool, "forget", measured)
    monkeypatch.setattr(encoder, "require_disk", lambda needed, folder: sizes.update(needed=needed))
    fixture = generate_fixture(BertConfig(100, 128, 2, 4, 512, "gelu_erf"), [60, 30, 45])
    assert check(target, fixture=fixture, dtype=dtype, device="cpu", scenarios="holes,large-scores").passed
    assert sizes["used"] <= sizes["needed"] <= 2 * sizes["used"]
