import numpy as np
import pytest

from bert_parity.fixtures import InputError, preset_fixture
from bert_parity.kernels import ops
from bert_parity.parity.reports import training as reports
from bert_parity.parity.training.task import watched_elements

torch = pytest.importorskip("torch")

from bert_parity.encoders.pytorch import BertEncoder, Lamb  # noqa: E402


def divergence_of(report):
    assert report.exit_status == 1, reports.describe(report)
    divergence = report.targets[0].drift.divergence
    return divergence.step, divergence.tensor


def with_gradient(name, change):
    def build(config):
        encoder = BertEncoder(config)
        encoder.get_parameter(name).register_hook(change)
        return encoder

    return build


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lamb"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_correct_encoders_pass(train, dtype, optimizer):
    report = train("torch-fused", "torch-stock", dtype=dtype, optimizer=optimizer)
    assert report.exit_status == 0, reports.describe(report)
    # Far below the allowance would mean that the run was more exact than the dtype that was asked for.
    assert all(drift.worst_ratio > 0.02 for drift in reports.drifts_of(report).values())


def test_dropout_is_followed_and_the_stock_encoder_is_skipped(train):
    dropped = train("torch-fused", "torch-stock", dropout=0.1, by_name=False)
    assert [result.status for result in dropped.targets] == ["passed", "skipped"]
    assert "torch-stock skipped" in reports.verdict_line(dropped)
    assert dropped.targets[0].drift.losses[0] != train("torch-fused").targets[0].drift.losses[0]


def test_a_port_whose_padded_rows_are_nan_passes(train):
    class Port(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.encoder = BertEncoder(config)

        def forward(self, hidden, mask):
            return self.encoder(hidden, mask)[-1].masked_fill(mask[..., None] == 0, torch.nan)

    assert train(Port).exit_status == 0


def test_weights_converted_once_and_never_again_are_caught(train, monkeypatch):
    """A single forward and backward pass cannot show this."""
    convert, converted = ops.convert_all, {}

    def stale(ctx, weights, dtype):
        return converted.setdefault(weights[0].pointer, convert(ctx, weights, dtype))

    monkeypatch.setattr(ops, "convert_all", stale)
    assert divergence_of(train("torch-fused", dtype="float16")) == (2, "loss")


def test_a_gradient_that_is_off_by_a_thousandth_is_caught(train):
    port = with_gradient("layer.0.intermediate.dense.weight", lambda gradient: gradient * 1.001)
    assert divergence_of(train(port, optimizer="sgd")) == (1, "layer.0.ffn_in.weight")


def test_a_wrong_optimiser_is_caught(train, monkeypatch):
    adamw = torch.optim.AdamW
    monkeypatch.setattr(torch.optim, "AdamW", lambda *given: adamw(*given[:-1], weight_decay=0.0))
    assert divergence_of(train("torch-stock"))[0] == 1


@pytest.mark.parametrize(
    "fault",
    [
        lambda groups, options: options.update(max_grad_norm=None),
        lambda groups, options: [group.update(weight_decay=0.0) for group in groups],
        lambda groups, options: [group.update(weight_decay=0.01) for group in groups],
        lambda groups, options: [group.update(weight_decay=2 * group["weight_decay"]) for group in groups],
    ],
    ids=["no clipping", "no trust ratio", "a trust ratio everywhere", "twice the decay"],
)
def test_a_wrong_lamb_is_caught(train, monkeypatch, fault):
    def faulty(groups, *given, **options):
        fault(groups, options)
        return Lamb(groups, *given, **options)

    monkeypatch.setattr("bert_parity.parity.training.torch_steps.Lamb", faulty)
    assert divergence_of(train("torch-fused", optimizer="lamb", steps=2))[0] == 1


def test_one_element_that_is_not_watched_is_caught_at_the_end(train, small):
    watched = watched_elements(small, 0)["layer.0.ffn_out.weight"]
    element = torch.tensor([np.setdiff1d(np.arange(100), watched)[0]])
    port = with_gradient(
        "layer.0.output.dense.weight",
        lambda gradient: gradient.flatten().index_fill(0, element, 0).view_as(gradient),
    )
    assert divergence_of(train(port, steps=1)) == (1, "layer.0.ffn_out.weight")


def test_nan_never_passes(train):
    report = train(with_gradient("layer.1.output.LayerNorm.bias", lambda gradient: gradient * torch.nan))
    assert divergence_of(report) == (1, "layer.1.ffn_norm.bias")
    assert reports.describe(report).splitlines()[-1].startswith("FAILED")


def test_a_check_that_could_not_fail_is_refused(train):
    with pytest.raises(InputError, match="no target could fail"):
        train("torch-stock", rate=1e-12)


def test_a_run_that_blows_up_is_no_verdict(train):
    with pytest.raises(InputError, match="overflows float16"):
        train("torch-stock", optimizer="sgd", rate=1e6, dtype="float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_on_a_gpu(train, dtype):
    report = train(
        "torch-fused", "torch-stock", fixture=preset_fixture(), steps=20, dtype=dtype, device="cuda"
    )
    assert report.exit_status == 0, reports.describe(report)
    assert all(result.backend.startswith("cuda") for result in report.targets)
