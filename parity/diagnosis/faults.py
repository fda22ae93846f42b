"""The known faults. To add one, give it a row in `KNOWN`; docs/faults.md lists them for users."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import Array, keep_mantissa
from bert_parity.parity.core.tensors import BACKWARD, BACKWARD_ORDER, FORWARD
from bert_parity.parity.diagnosis import weight_faults
from bert_parity.parity.diagnosis.edits import (
    DENSE,
    HIDDEN,
    Family,
    Fault,
    Scene,
    changed,
    narrowed,
    pre_norm,
    with_key_bias,
)
from bert_parity.parity.oracle.layer import Layer

USUAL_EPS = (1e-5, 1e-12, 1e-6, 1e-8, 1e-3)
_BLOCKS = (("attention",), ("ffn",), ("attention", "ffn"))
_ACTIVATION_NAMES = {
    "gelu_erf": "erf GELU",
    "gelu_tanh": "tanh GELU",
    "relu": "ReLU",
    "identity": "missing",
    "swish": "swish",
}


Suspects = Callable[[Scene], Iterable[Fault | Family]]


@dataclass(frozen=True)
class Known:
    """A diagnosis replays `suspects`, simplest first. `blind-spots` plants `example`, or else the first."""

    remedy: str
    suspects: Suspects
    example: Callable[[Scene], Fault] | None = None

    def planted(self, scene: Scene) -> Fault | None:
        first = self.example(scene) if self.example else next(iter(self.suspects(scene)), None)
        return first.example if isinstance(first, Family) else first


def eps_detail(eps: float, expected: float) -> str:
    return f"LayerNorm's eps is {number(eps)}, expected {number(expected)}"


def _eps(scene: Scene) -> Iterator[Family]:
    expected = scene.config.layer_norm_eps
    usual = tuple(value for value in USUAL_EPS if value != expected)
    for blocks in _BLOCKS:

        def at(eps: float, blocks: Sequence[str] = blocks) -> Fault:
            wrong = {f"{block}_norm": eps for block in blocks}
            return Fault(
                eps_detail(eps, expected),
                f"{blocks[0]}.norm",
                lambda layer: replace(layer, eps={**layer.eps, **wrong}),
            )

        yield Family(at, usual, lambda eps: 0 <= eps <= 1)


def _activations(other_gelu: bool) -> Suspects:
    def suspects(scene: Scene) -> Iterator[Fault]:
        expected = scene.config.hidden_act
        for name, words in _ACTIVATION_NAMES.items():
            if name != expected and other_gelu == (name.startswith("gelu") and expected.startswith("gelu")):

                def edit(layer: Layer, name: str = name) -> Layer:
                    return replace(layer, activation=name)

                yield Fault(
                    f"The activation is {words}, expected {_ACTIVATION_NAMES[expected]}",
                    "ffn.activation",
                    edit,
                )

    return suspects


def _norm_order(_: Scene) -> Iterator[Fault]:
    for blocks in reversed(_BLOCKS):
        site = "attention.query" if "attention" in blocks else "ffn.preactivation"
        yield Fault(
            f"The norm comes before the {' and '.join(blocks)} branch (pre-norm)", site, pre_norm(blocks)
        )


def _attention_scale(scene: Scene) -> Iterator[Family]:
    size, hidden = scene.head_size, scene.config.hidden_size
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
    yield Family(at, tuple(reversed(names)), lambda scale: scale > 0.1 / hidden)


def _mask(*variants: tuple[str, float, float], padded_only: bool = False) -> Suspects:
    return lambda _: [
        Fault(detail, "attention.context", with_key_bias(real, padding), padded_only=padded_only)
        for detail, real, padding in variants
    ]


def _residual_missing(_: Scene) -> Iterator[Fault]:
    for blocks in _BLOCKS:
        skips = [f"{block}.skip" for block in blocks]

        def edit(layer: Layer, skips: Sequence[str] = skips) -> Layer:
            return changed(BACKWARD, skips, np.zeros_like)(changed(FORWARD, skips, np.zeros_like)(layer))

        yield Fault(
            f"The skip connection around the {' and '.join(blocks)} branch is missing", skips[0], edit
        )


def gradient_detail(name: str, factor: float) -> str:
    return f"The gradient of {name} is {factor:.4g} times what it should be"


def _gradient_scale(_: Scene) -> Iterator[Family]:
    for site in BACKWARD_ORDER[1:-1]:

        def at(factor: float, site: str = site) -> Fault:
            edit = changed(BACKWARD, [site], lambda gradient: gradient * factor)
            return Fault(gradient_detail(site, factor), site, edit, BACKWARD)

        # A gradient of zero is a cut in the graph, which is some other fault.
        yield Family(at, (0.9,), lambda factor: abs(factor) > 1e-5)


def _tf32(_: Scene) -> Fault:
    edit = narrowed((*DENSE, "scores", "context"), ("left", "right"), lambda value: keep_mantissa(value, 10))
    return Fault("Products use TF32", "attention.query", edit)


def _dropout(_: Scene) -> Fault:
    def drop(value: Array) -> Array:
        return value * (draws.uniform(0, "dropout", value.shape) >= 0.1) / 0.9

    return Fault(
        "Dropout of 0.1 follows ffn_out", "ffn.projection", changed(FORWARD, ["ffn.projection"], drop)
    )


def _nan(_: Scene) -> Fault:
    def spoil(value: Array) -> Array:
        return np.where(np.arange(value.shape[1]) == 0, np.float32(np.nan), value)

    return Fault("One feature is NaN", "attention.context", changed(FORWARD, ["attention.context"], spoil))


def _not_replayed(_: Scene) -> tuple[()]:
    """For the faults that `signatures` recognises, since no replay could repeat them exactly."""
    return ()


KNOWN = {
    "layernorm-eps": Known(
        "Pass config.layer_norm_eps to every LayerNorm; the frameworks' default is 1e-5", _eps
    ),
    "gelu-variant": Known(
        'Set gelu\'s approximate argument to match: "gelu" is erf in Hugging Face, tanh in MLPerf',
        _activations(other_gelu=True),
    ),
    "activation": Known(
        "Apply config.hidden_act between the two feed-forward products", _activations(other_gelu=False)
    ),
    "norm-order": Known("Compute LayerNorm(x + f(x)): turn off norm_first or normalize_before", _norm_order),
    "reduced-precision": Known(
        "Turn off TF32 and autocast, and remove casts to half precision", _not_replayed, _tf32
    ),
    "weight-transposed": Known(
        "PyTorch stores a Linear's weight as [out, in] and Paddle as [in, out]", weight_faults.transposed
    ),
    "qkv-layout": Known(
        "Split the projection in the order of its rows: all of Q, then K, then V", weight_faults.qkv_layout
    ),
    "attention-scale": Known("Divide the scores once by the square root of the head size", _attention_scale),
    "mask-inverted": Known(
        "Hide the positions where the mask is 0; if the model wants true for padding, give --mask padding",
        _mask(("Attention goes to the padding, and the real tokens are hidden", HIDDEN, 0), padded_only=True),
    ),
    "mask-added": Known(
        "Add (1 - mask) * -10000 to the scores; if the model wants an additive mask, give --mask additive",
        _mask(("The 1/0 mask is added to the scores", 1, 0), ("1 - mask is added to the scores", 0, 1)),
    ),
    "mask-ignored": Known(
        "Pass the mask down to every layer's attention", _mask(("Padding is attended to", 0, 0))
    ),
    "residual-missing": Known("Add the branch's input to its output before the norm", _residual_missing),
    "bias-missing": Known(
        "Give every Linear and LayerNorm its bias, and load it; beta is the bias", weight_faults.bias_missing
    ),
    "weights-not-loaded": Known(
        "Load after initialising, check for missing keys, and compute with the parameters, not copies",
        weight_faults.not_loaded,
        weight_faults.fresh_weights,
    ),
    "dropout-active": Known(
        "Pass training=self.training to dropout, and call eval() on every module", _not_replayed, _dropout
    ),
    "gradient-scale": Known(
        "Check the factor in the custom backward, such as dropout's 1 / (1 - p)", _gradient_scale
    ),
    "non-finite": Known(
        "Look for a mask value or a sum beyond the dtype's range, 0 * inf, or a division by zero",
        _not_replayed,
        _nan,
    ),
}


def number(value: float) -> str:
    """1e-5 rather than 1e-05."""
    return f"{value:.3g}".replace("e-0", "e-")
