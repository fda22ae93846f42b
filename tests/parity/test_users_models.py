"""Models as people have them: other names, other conventions, and compiled."""

import dataclasses

import numpy as np
import pytest
from ports import found, port, torch_encoder

from bert_parity.fixtures import InputError, generate_fixture
from bert_parity.parity import assert_parity

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.mark.parametrize("part", ["model", "encoder"])
@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_hugging_face_models_need_no_glue(run, transformers, family, part):
    def build(config):
        if family == "DistilBert":
            sizes = {
                "dim": config.hidden_size,
                "hidden_dim": config.intermediate_size,
                "n_heads": config.num_attention_heads,
            }
            model = transformers.DistilBertModel(
                transformers.DistilBertConfig(vocab_size=config.vocab_size, n_layers=3, **sizes)
            )
            return model if part == "model" else model.transformer
        fields = {name: value for name, value in config.to_dict().items() if name != "model_type"}
        model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**fields))
        return model if part == "model" else model.encoder

    report = run(build)
    assert report.passed, str(report)
    names = {item.key.name for item in report.targets[0].comparisons}
    assert {"attention.query", "ffn.activation", "query.weight"} <= names
    assert ("embeddings.output" in names, "pooler.output" in names) == (
        part == "model",
        part == "model" and family != "DistilBert",
    )


@pytest.mark.parametrize("forward_only", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_encoder_is_called_in_its_own_convention(run, batch_first, forward_only):
    assert run(
        lambda config: torch_encoder(config, batch_first=batch_first), forward_only=forward_only
    ).passed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"norm_first": True}, "norm-order"),
        ({"activation": "relu"}, "activation"),
        ({"layer_norm_eps": 1e-5}, "layernorm-eps"),
        ({"bias": False}, "bias-missing"),
    ],
)
def test_wrong_options_of_torchs_encoder_are_named(run, options, cause):
    findings = run(lambda config: torch_encoder(config, **options)).targets[0].findings
    assert {(finding.key.layer, finding.cause) for finding in findings} == {
        (layer, cause) for layer in range(3)
    }


def test_a_compiled_model_is_checked_as_compiled(run):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    assert run(lambda config: torch.compile(torch_encoder(config), backend=backend, fullgraph=True)).passed
    assert graphs


@pytest.mark.parametrize("compilations_allowed", [1, 8])
def test_no_compiled_layer_falls_back_to_eager_code(run, small, compilations_allowed):
    """Past its limit, PyTorch's compiler runs the plain code, in which a compiler's fault would not show."""
    graphs, deep = [], generate_fixture(small.config.replace(num_hidden_layers=10), [20, 7, 13])

    def faulty(graph, inputs):
        graphs.append(graph)
        return lambda *given: [output * 1.001 for output in graph(*given)]

    def build(config):
        encoder = torch_encoder(config)
        for index, layer in enumerate(encoder.layers):
            layer.compile(backend=faulty if index == 9 else "eager")
        return encoder

    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=compilations_allowed):
        assert found(run(build, fixture=deep)) == (None, (9, "output"))
        needed = len(graphs)
        assert found(run(build, fixture=deep)) == (None, (9, "output"))
    assert len(graphs) == needed


def test_a_layer_left_in_training_mode_is_named(run):
    def build(config):
        encoder = torch_encoder(config)
        encoder.layers[1].train = lambda mode: None
        return encoder

    assert found(run(build)) == ("dropout-active", (1, "attention.residual"))


@pytest.mark.paddle
def test_paddles_encoder_with_its_default_eps(run):
    paddle = pytest.importorskip("paddle")

    def build(config):
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        return paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(*sizes, activation="gelu"), 3)

    assert found(run(build)) == ("layernorm-eps", (0, "attention.norm"))
    assert run(build, dtype="float16").targets[0].reason == "Paddle has no float16 matmul on the CPU"


def test_the_mask_convention_can_be_chosen(run):
    class Wrapper(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.inner = torch_encoder(config, batch_first=True)

        def forward(self, x, hide):
            return self.inner(x, src_key_padding_mask=hide.bool())

    assert found(run(Wrapper))[0] == "mask-inverted"
    assert run(Wrapper, mask="padding").passed


@pytest.mark.parametrize(
    "wrap", [lambda y: [y * 0, y], lambda y: (y, None), lambda y: {"last_hidden_state": y}]
)
def test_the_output_is_found_in_what_is_returned(run, wrap):
    class Encoder(port()):
        def forward(self, x, mask):
            return wrap(super().forward(x, mask))

    assert run(Encoder).passed


def test_a_list_of_right_layers_does_not_excuse_a_wrong_output(run):
    class Encoder(port()):
        def forward(self, x, mask):
            y = super().forward(x, mask)
            return y * 1.01, [y]

    assert found(run(Encoder)) == (None, (2, "encoder.output"))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "way", ["padding-differs", "direct-forward", "checkpoint", "reentrant", "one-at-a-time", "sorted"]
)
def test_correct_ports_that_run_their_layers_in_other_ways_pass(run, way):
    from torch.utils.checkpoint import checkpoint

    def sorted_by_length(layer, x, mask):
        order = mask.sum(1).argsort()
        return layer(x[order], mask[order])[order.argsort()]

    steps = {
        "padding-differs": lambda layer, x, mask: (
            layer(x, mask) * mask[..., None] + 7 * (1 - mask[..., None])
        ),
        "direct-forward": lambda layer, x, mask: layer.forward(x, mask),
        "checkpoint": lambda layer, x, mask: checkpoint(layer, x, mask, use_reentrant=False),
        "reentrant": lambda layer, x, mask: checkpoint(layer, x, mask, use_reentrant=True),
        "one-at-a-time": lambda layer, x, mask: torch.cat(
            [layer(x[b : b + 1], mask[b : b + 1]) for b in range(len(x))]
        ),
        "sorted": sorted_by_length,
    }

    class Encoder(port()):
        def forward(self, x, mask):
            for layer in self.layer:
                x = steps[way](layer, x, mask)
            return x

    report = run(Encoder)
    assert report.passed, str(report)


def test_a_linear_that_applies_the_activation_too_is_no_fault(run):
    class LinearActivation(nn.Linear):
        def forward(self, x):
            return nn.functional.gelu(super().forward(x))

    def build(config, faults=()):
        model = port(faults={0: "no-activation", 1: ("no-activation", *faults), 2: "no-activation"})(config)
        for layer in model.layer:
            layer.intermediate.dense = LinearActivation(config.hidden_size, config.intermediate_size)
        return model

    assert run(build).passed
    assert found(run(lambda config: build(config, ["no-scale"]))) == (
        "attention-scale",
        (1, "attention.context"),
    )


def test_unknown_names_are_listed_with_their_likely_match_and_can_be_mapped(run):
    def build(config):
        model = port()(config)
        for layer in model.layer:
            layer.fc1 = layer.intermediate._modules.pop("dense")
            layer.intermediate.__dict__["dense"] = layer.fc1
        return model

    report = run(build)
    assert report.exit_status == 2
    assert "layer.0.fc1.weight [160, 64]: likely ffn_in.weight" in str(report)
    assert run(build, mapping={"fc1": "ffn_in"}).passed


def test_layers_that_share_their_weights_fail(run):
    def build(config):
        model = port()(config)
        model.layer[2] = model.layer[1]
        return model

    report = run(build)
    assert "holds layer 2's query.weight" in str(report), str(report)
    assert report.targets[0].first_divergence.layer == 1


def test_a_model_without_gradients_fails_unless_the_check_is_forward_only(run):
    class Encoder(port()):
        @torch.no_grad()
        def forward(self, x, mask):
            return super().forward(x, mask)

    assert "--forward-only" in str(report := run(Encoder)) and report.exit_status == 1
    assert run(Encoder, forward_only=True).passed


def test_a_port_with_no_dropout_fails_only_at_a_rate_above_0(run):
    report = run(port(), dropout=0.1)
    assert (report.exit_status, report.targets[0].cause) == (1, "dropout-site")
    assert run(port(), dropout=0).passed


def test_a_mismatch_outranks_an_error(run):
    report = run(lambda config: 1 / 0, port(faults={0: "relu"}))
    assert (report.exit_status, [result.status for result in report.targets]) == (1, ["error", "failed"])


def test_assert_parity_raises_with_the_report(small):
    assert assert_parity(port()(small.config), fixture=small, device="cpu").passed
    with pytest.raises(AssertionError, match=r"Cause: activation \(layer 1"):
        assert_parity(port(faults={1: "relu"}), fixture=small, device="cpu")


def test_a_fixture_that_overflows_the_dtype_is_refused(run, small):
    huge = dataclasses.replace(small, hidden_states=small.hidden_states * np.float32(3e3))
    with pytest.raises(InputError, match="even a correct computation overflows float16"):
        run(port(), fixture=huge, dtype="float16")


@pytest.mark.paddle
@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("compiled", ["encoder", "layers"])
def test_a_paddle_model_is_checked_through_to_static(run, compiled, full_graph):
    paddle = pytest.importorskip("paddle")
    if not full_graph and paddle.__version__.startswith("2."):
        pytest.skip("Paddle 2 converts whole graphs")

    def build(config, activation="gelu"):
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        encoder = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(*sizes, 0.1, "gelu"), 3)
        encoder.layers[1].activation = getattr(paddle.nn.functional, activation)
        for layer in encoder.layers:
            layer.norm1._epsilon = layer.norm2._epsilon = config.layer_norm_eps
        for module in [encoder] if compiled == "encoder" else encoder.layers:
            paddle.jit.to_static(module, full_graph=full_graph)
        return encoder

    right, wrong = run(build, lambda config: build(config, "relu"), mask="additive").targets
    assert right.status == "passed", right
    assert any(item.key.is_parameter for item in right.comparisons)
    assert (wrong.cause, wrong.first_divergence.layer) == ("activation", 1)


def test_a_subclass_of_a_model_with_a_task_head_is_checked_without_it(run, transformers):
    class Classifier(transformers.BertForSequenceClassification):
        pass

    report = run(Classifier)
    assert report.passed
    assert "its task head" in report.targets[0].not_checked


def test_a_model_that_rejects_its_arguments_is_told_what_they_were(run):
    class Encoder(port()):
        def forward(self, x, mask):
            return super().forward(x, mask[:, 0, 0, :] == 0)

    assert "Its mask was keep (integer [B, S], 1 for a real token); --mask" in str(run(Encoder))
    assert run(Encoder, mask="additive").passed
