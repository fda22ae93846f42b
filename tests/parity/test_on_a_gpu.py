"""Users' models on a GPU, with the oracle on the host and on the card."""

import pytest
from ports import LISTED, found, port, torch_encoder
from whole_ports import whole_port

from bert_parity.fixtures.model.precision import PRECISIONS
from bert_parity.parity import check
from bert_parity.parity.core import sizes

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "cupy"])
def run(request, small, monkeypatch):
    if request.param == "cupy":
        monkeypatch.setattr(sizes, "_WORTH_A_GPU", 0)
    assert sizes.oracle_module(small, "cuda").__name__ == request.param
    return lambda *targets, **options: check(*targets, fixture=small, device="cuda", **options)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_a_whole_stock_model_passes(run, transformers, dtype):
    report = run(transformers.BertModel, dtype=dtype)
    assert report.passed, str(report)
    assert {"embeddings.output", "pooler.output"} <= {item.key.name for item in report.targets[0].comparisons}


@pytest.mark.parametrize("fault", ["eps-both", "tanh", "mask-added", "dropout", "gradient-branch"])
def test_a_fault_in_a_layer_is_named(run, fault):
    cause, (layer, _) = found(run(port(faults={1: fault})))
    assert (layer, cause) == (1, LISTED[fault][0])


def test_faults_outside_the_layers_are_named(run):
    findings = run(whole_port("torch", "eps", "pooler-no-bias")).targets[0].findings
    assert [(finding.key.name, finding.cause) for finding in findings] == [
        ("embeddings.output", "layernorm-eps"),
        ("pooler.output", "bias-missing"),
    ]


def test_the_cards_own_tf32_is_named(run, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    result = run(port()).targets[0]
    assert result.header.tf32
    assert {finding.cause for finding in result.findings} == {"reduced-precision"}


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_a_model_as_the_reference(run, dtype):
    report = run(port(), port(faults={1: "relu"}), reference=torch_encoder, dtype=dtype)
    assert [(target.status, target.cause) for target in report.targets] == [
        ("passed", None),
        ("failed", "activation"),
    ]


def test_the_tanh_gelu_of_pytorchs_fast_path_is_named(request):
    def build(config):
        return torch_encoder(config, batch_first=True)

    fast, built_in = check(build, "torch-stock", device="cuda", forward_only=True).targets
    assert ({finding.cause for finding in fast.findings}, built_in.status) == ({"gelu-variant"}, "passed")
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    torch.backends.mha.set_fastpath_enabled(False)
    assert check(build, device="cuda", forward_only=True).passed
