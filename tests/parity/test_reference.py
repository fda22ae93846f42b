"""A user's own model in place of the oracle, and variants of BERT."""

import pytest
from ports import found, port, torch_encoder

from bert_parity.fixtures import InputError

torch = pytest.importorskip("torch")
nn = torch.nn


def variant(framework, faults=None):
    """Pre-norm, with a last norm and a projection that BERT has not."""
    lib = __import__(framework)

    class Variant(
        port(framework, {layer: ("pre-norm", *(faults or {}).get(layer, ())) for layer in range(3)})
    ):
        def __init__(self, config):
            super().__init__(config)
            self.final_norm, self.final = (
                lib.nn.LayerNorm(config.hidden_size),
                lib.nn.Linear(*[config.hidden_size] * 2),
            )

        def forward(self, x, mask):
            return self.final(self.final_norm(super().forward(x, mask)))

    return Variant


def test_a_variant_of_bert_is_checked_against_its_own_reference(run, framework):
    report = run(variant(framework), reference=variant("torch"))
    assert report.passed, str(report)
    assert "extra.final.weight" in {item.key.name for item in report.targets[0].comparisons}
    report = run(variant(framework, {1: ["tanh"]}), reference=variant("torch"))
    assert found(report) == (None, (1, "ffn.activation"))
    assert "reference differs from the oracle" in str(report)


def test_a_variants_parameters_are_matched_within_their_layer(run):
    def build(stack, first, wrong_in=None):
        class Variant(nn.Module):
            def __init__(self, config):
                super().__init__()
                layers = enumerate(port()(config).layer, first)
                gated = {str(at): nn.ModuleDict({"block": each, "gate": nn.PReLU()}) for at, each in layers}
                self.add_module(stack, nn.ModuleDict(gated))

            def forward(self, x, mask):
                for index, layer in enumerate(self.get_submodule(stack).values()):
                    slope = layer.gate.weight
                    x = layer.block(x, mask) * (slope.detach() if index == wrong_in else slope)
                return x

        return Variant

    assert run(build("blocks", 1), reference=build("layer", 0)).passed
    assert found(run(build("blocks", 1, 1), reference=build("layer", 0))) == (None, (1, "extra.gate.weight"))


@pytest.mark.parametrize("other", ["post.dense", "layer.2.pre.dense", "pre.dense.1"])
def test_a_variants_parameters_with_like_names_are_told_apart(run, other):
    def build(*order):
        class Variant(port()):
            def __init__(self, config):
                super().__init__(config)
                for path in ("pre.dense", other):
                    *parents, leaf = path.split(".")
                    owner = self
                    for part in parents:
                        owner = owner._modules.setdefault(part, nn.Module())
                    owner.add_module(leaf, nn.Linear(*[config.hidden_size] * 2))

            def forward(self, x, mask):
                first, second = map(self.get_submodule, order)
                return second(super().forward(first(x), mask))

        return Variant

    reference = build("pre.dense", other)
    same = run(build("pre.dense", other), reference=reference)
    assert same.passed and len(same.targets[0].header.extra_parameters) == 4
    assert run(build(other, "pre.dense"), reference=reference, forward_only=True).exit_status == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_causes_are_named_when_the_reference_is_bert(run, dtype):
    assert run(port(style="handwritten"), reference=torch_encoder, dtype=dtype).passed
    assert found(run(port(faults={1: "relu"}), reference=torch_encoder, dtype=dtype)) == (
        "activation",
        (1, "ffn.activation"),
    )


def test_a_paddle_model_can_be_the_reference(run):
    pytest.importorskip("paddle")
    assert run(port(), reference=port("paddle")).passed


def test_a_reference_that_cannot_serve_is_refused(run):
    with pytest.raises(InputError, match="differs from run to run"):
        run(port(), reference=port(faults={0: "dropout"}))
    assert (
        "Only one of this model and the reference"
        in run(port(), reference=variant("torch")).targets[0].reason
    )
