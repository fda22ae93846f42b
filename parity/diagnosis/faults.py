"""The known faults. To add one, give it a row in `KNOWN`; docs/faults.md lists them for users."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bert_parity.fixtures.model.architecture import Block, Kind, parameters_of
from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import Array, keep_mantissa
from bert_parity.parity.core.tensors import BACKWARD, FORWARD
from bert_parity.parity.diagnosis import (
    attention_faults,
    block_faults,
    float8_faults,
    overflows,
    position_faults,
    stale_state,
    weight_faults,
)
from bert_parity.parity.diagnosis.edits import (
    Fault,
    FittedFault,
    LayerUnderTest,
    changed,
    forward_products,
    narrowed,
)
from bert_parity.parity.diagnosis.faulty_layer import FaultyLayer

USUAL_EPS = (1e-5, 1e-12, 1e-6, 1e-8, 1e-3)
_ACTIVATION_NAMES = {
    "gelu_erf": "erf GELU",
    "gelu_tanh": "tanh GELU",
    "relu": "ReLU",
    "identity": "missing",
    "swish": "swish",
}


Suspects = Callable[[LayerUnderTest], Iterable[Fault | FittedFault]]


@dataclass(frozen=True)
class KnownFault:
    """
    Attributes:
        suspects: What a diagnosis replays, simplest first.
        example: What `blind-spots` plants, if not the first suspect.
        yields: Where a commoner fault gives the same numbers, that one is named. A weak mask, for one, is
            an ignored mask once the scores are large enough.
        needs_scenario: An ordinary batch cannot show it, so `blind-spots` does not plant it.
    """

    remedy: str
    suspects: Suspects
    example: Callable[[LayerUnderTest], Fault | None] | None = None
    yields: bool = False
    needs_scenario: bool = False

    def planted(self, under_test: LayerUnderTest) -> Fault | None:
        if self.needs_scenario:
            return None
        if self.example:
            return self.example(under_test)
        faults = (
            item.example if isinstance(item, FittedFault) else item for item in self.suspects(under_test)
        )
        return next((fault for fault in faults if fault.applies(under_test)), None)


def eps_detail(eps: float, expected: float) -> str:
    return f"LayerNorm's eps is {number(eps)}, expected {number(expected)}"


def _each_and_both(under_test: LayerUnderTest) -> list[tuple[Block, ...]]:
    blocks = under_test.architecture.blocks
    return [*zip(blocks), blocks]


def _names(blocks: Sequence[Block]) -> str:
    return " and ".join(block.name for block in blocks)


def _eps(under_test: LayerUnderTest) -> Iterator[FittedFault]:
    expected = under_test.config.layer_norm_eps
    usual = tuple(value for value in USUAL_EPS if value != expected)
    architecture = under_test.architecture
    norms = (*architecture.layer_roles_of(Kind.NORM), *filter(None, [architecture.final_norm]))
    # Each by itself, and then all. Other layers may have norms that this one lacks.
    for first, names in (*((norm, [norm.name]) for norm in norms), (norms[0], list(under_test.model.roles))):

        def at(eps: float, site: str = first.writes, names: Sequence[str] = names) -> Fault:
            return Fault(
                eps_detail(eps, expected),
                site,
                lambda layer: replace(layer, eps={**layer.eps, **dict.fromkeys(names, eps)}),
                setting=("layer_norm_eps", eps),
            )

        yield FittedFault(at, usual, lambda eps: 0 <= eps <= 1)


def _activations(other_gelu: bool) -> Suspects:
    def suspects(under_test: LayerUnderTest) -> Iterator[Fault]:
        expected = under_test.config.hidden_act
        for name, words in _ACTIVATION_NAMES.items():
            if name != expected and other_gelu == (name.startswith("gelu") and expected.startswith("gelu")):

                def edit(layer: FaultyLayer, name: str = name) -> FaultyLayer:
                    return replace(layer, activation=name)

                yield Fault(
                    f"The activation is {words}, expected {_ACTIVATION_NAMES[expected]}",
                    "ffn.activation",
                    edit,
                    setting=("hidden_act", name),
                )

    return suspects


def _attention_scale(under_test: LayerUnderTest) -> Iterator[FittedFault]:
    size, hidden = under_test.head_size, under_test.config.hidden_size
    names = {
        1 / math.sqrt(hidden): "1/sqrt(H)",
        2 / math.sqrt(size): "2/sqrt(d)",
        1 / size: "1/d",
        1.0: "no scale",
    }

    def at(scale: float) -> Fault:
        known = f" ({names[scale]})" if scale in names else ""
        detail = f"Scores are scaled by {scale:.4g}{known}, expected {1 / math.sqrt(size):.4g} (1/sqrt(d))"
        return Fault(detail, "attention.context", lambda layer: replace(layer, scale=scale))

    # A scale near zero is attention that ignores its scores, which is some other fault.
    yield FittedFault(at, tuple(reversed(names)), lambda scale: scale > 0.1 / hidden)


def _residual_missing(under_test: LayerUnderTest) -> Iterator[Fault]:
    for blocks in _each_and_both(under_test):
        skips = [block.skip for block in blocks]

        def edit(layer: FaultyLayer, skips: Sequence[str] = skips) -> FaultyLayer:
            return changed(BACKWARD, skips, np.zeros_like)(changed(FORWARD, skips, np.zeros_like)(layer))

        yield Fault(f"The skip connection around the {_names(blocks)} branch is missing", skips[0], edit)


def gradient_detail(name: str, factor: float) -> str:
    return f"The gradient of {name} is {factor:.4g} times what it should be"


def _gradient_scale(under_test: LayerUnderTest) -> Iterator[FittedFault]:
    architecture = under_test.architecture
    # The layer's output is an inner tensor only where a final norm follows it.
    inner = architecture.backward_order[0 if architecture.final_norm else 1 :]
    for site in (*inner, *parameters_of(architecture.stack_roles)):

        def at(factor: float, site: str = site) -> Fault:
            edit = changed(BACKWARD, [site], lambda gradient: gradient * factor)
            return Fault(gradient_detail(site, factor), site, edit, BACKWARD)

        # A gradient of zero is a cut in the graph, which is some other fault.
        yield FittedFault(at, (0.9,), lambda factor: abs(factor) > 1e-5)


def _tf32(under_test: LayerUnderTest) -> Fault:
    edit = narrowed(
        forward_products(under_test.architecture), ("left", "right"), lambda value: keep_mantissa(value, 10)
    )
    return Fault("Products use TF32", "attention.query", edit)


def _dropout(_: LayerUnderTest) -> Fault:
    def drop(value: Array) -> Array:
        return value * (draws.uniform(0, "dropout", value.shape) >= 0.1) / 0.9

    return Fault(
        "Dropout of 0.1 follows ffn_out", "ffn.projection", changed(FORWARD, ["ffn.projection"], drop)
    )


def _nan(_: LayerUnderTest) -> Fault:
    def spoil(value: Array) -> Array:
        return np.where(np.arange(value.shape[1]) == 0, np.float32(np.nan), value)

    return Fault("One feature is NaN", "attention.context", changed(FORWARD, ["attention.context"], spoil))


def _not_replayed(_: LayerUnderTest) -> tuple[()]:
    """For the faults that `signatures` recognises, since no replay could repeat them exactly."""
    return ()


def _conditional(remedy: str, suspects: Suspects) -> KnownFault:
    return KnownFault(remedy, suspects, yields=True, needs_scenario=True)


KNOWN = {
    "layernorm-eps": KnownFault(
        "Pass config.layer_norm_eps to every LayerNorm; the frameworks' default is 1e-5", _eps
    ),
    "gelu-variant": KnownFault(
        'Set gelu\'s approximate argument to match: "gelu" is erf in Hugging Face, tanh in MLPerf',
        _activations(other_gelu=True),
    ),
    "activation": KnownFault(
        "Apply config.hidden_act between the two feed-forward products", _activations(other_gelu=False)
    ),
    "norm-order": KnownFault(
        "Compute LayerNorm(x + f(x)): turn off norm_first or normalize_before. "
        "ModernBERT has x + f(LayerNorm(x))",
        block_faults.norm_order,
    ),
    "reduced-precision": KnownFault(
        "Turn off TF32 and autocast, and remove casts to half precision", _not_replayed, _tf32
    ),
    "weight-transposed": KnownFault(
        "PyTorch stores a Linear's weight as [out, in] and Paddle as [in, out]", weight_faults.transposed
    ),
    "qkv-layout": KnownFault(
        "Split the projection in the order of its rows: all of Q, then K, then V", weight_faults.qkv_layout
    ),
    "attention-scale": KnownFault(
        "Divide the scores once by the square root of the head size", _attention_scale
    ),
    "mask-inverted": KnownFault(
        "Hide the positions where the mask is 0; if the model wants true for padding, give --mask padding",
        attention_faults.inverted,
    ),
    "mask-added": KnownFault(
        "Add (1 - mask) * -10000 to the scores; if the model wants an additive mask, give --mask additive",
        attention_faults.added,
    ),
    "mask-ignored": KnownFault("Pass the mask down to every layer's attention", attention_faults.ignored),
    "residual-missing": KnownFault("Add the branch's input to its output before the norm", _residual_missing),
    "bias-missing": KnownFault(
        "Give every Linear and LayerNorm its bias, and load it; beta is the bias", weight_faults.bias_missing
    ),
    "weights-not-loaded": KnownFault(
        "Load after initialising, check for missing keys, and compute with the parameters, not copies",
        weight_faults.not_loaded,
        weight_faults.fresh_weights,
    ),
    "dropout-active": KnownFault(
        "Pass training=self.training to dropout, and call eval() on every module", _not_replayed, _dropout
    ),
    "gradient-scale": KnownFault(
        "Check the factor in the custom backward, such as dropout's 1 / (1 - p)", _gradient_scale
    ),
    "non-finite": KnownFault(
        "Look for a mask value or a sum beyond the dtype's range, 0 * inf, or a division by zero",
        _not_replayed,
        _nan,
    ),
    "mask-causal": KnownFault(
        "An encoder attends both ways: turn off is_causal, and drop the triangular mask",
        attention_faults.causal,
        yields=True,
    ),
    "swapped-axes": KnownFault(
        "Split as [B, S, heads, d] and transpose to [B, heads, S, d], and undo both; check batch_first",
        attention_faults.swapped_axes,
        yields=True,
    ),
    "mask-as-lengths": _conditional(
        "Hide the positions where the mask is 0, or refuse a mask that is not padded on the right",
        attention_faults.as_lengths,
    ),
    "mask-other-sequence": _conditional(
        "Broadcast the mask as [B, 1, 1, S]; to flatten it, use repeat_interleave along the batch",
        attention_faults.of_another_sequence,
    ),
    "mask-weak": _conditional("Hide padding with the dtype's lowest number", attention_faults.weak),
    "softmax-overflow": _conditional(
        "Scale before the product, subtract each row's largest score, and compute softmax in float32",
        overflows.in_softmax,
    ),
    "norm-overflow": _conditional("Compute LayerNorm's mean and variance in float32", overflows.in_norm),
    "stale-state": KnownFault(
        "Keep nothing between calls: save tensors for backward by call, and return a new tensor each time",
        stale_state.in_layer,
        needs_scenario=True,
    ),
    "float8-scale": KnownFault(
        "Update each FP8 scale from its tensor's peak, and undo a product with the scales that it used",
        float8_faults.wrong_scale,
        yields=True,
    ),
    "rotary-pairing": KnownFault(
        "Pair feature m of each head with m + d/2, and turn (x, y) to (x cos - y sin, y cos + x sin)",
        position_faults.rotary_pairing,
    ),
    "rotary-theta": KnownFault(
        "Take theta from the config, for each kind of layer, and compute theta^(-2m/d) in float32",
        position_faults.rotary_theta,
    ),
    "rotary-positions": KnownFault(
        "Rotate the queries and the keys, and nothing else, by each token's column in the batch",
        position_faults.rotary_positions,
    ),
    "window-missing": KnownFault(
        "In the local layers, hide each key further than local_attention / 2 from its query",
        position_faults.window_missing,
    ),
    "window-size": KnownFault(
        "Keep the keys with |i - j| <= local_attention / 2, both ends included", position_faults.window_size
    ),
    "window-layers": KnownFault(
        "Follow layer_types: layer n, counted from 0, is global if n % global_attn_every_n_layers is 0",
        position_faults.window_layers,
    ),
    "relative-buckets": KnownFault(
        "Bucket |j - i| in 16 steps that widen up to a distance of 128, and add 16 where j > i",
        position_faults.bias_buckets,
    ),
    "relative-bias": KnownFault(
        "Add the one [buckets, heads] table to the scaled scores of every layer",
        position_faults.relative_bias,
    ),
    "gate-swapped": KnownFault(
        "Compute activation(gate) * up: the gate is the first half of ModernBERT's Wi, and NomicBERT's fc12",
        block_faults.gate,
    ),
    "norm-missing": KnownFault(
        "Normalise the embeddings; in a pre-norm model also each branch's input, and the last layer's output",
        block_faults.norm_missing,
    ),
    "norm-extra": KnownFault(
        "Remove it: only ModernBERT has a final norm, and its layer 0 has none before attention",
        block_faults.norm_extra,
        block_faults.planted_extra_norm,
    ),
}


def number(value: float) -> str:
    """1e-5 rather than 1e-05."""
    return f"{value:.3g}".replace("e-0", "e-")
