"""The known faults. To add one, give it a row in `KNOWN`; docs/faults.md lists them for users."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bert_parity.fixtures import draws
from bert_parity.fixtures.config import BertConfig
from bert_parity.parity.arrays import Array, keep_mantissa
from bert_parity.parity.diagnosis.edits import (
    HIDDEN,
    Family,
    Fault,
    changed,
    in_weights,
    narrowed,
    pre_norm,
    with_key_bias,
)
from bert_parity.parity.oracle.layer import PROJECTIONS, Layer
from bert_parity.parity.tensors import BACKWARD, BACKWARD_ORDER, FORWARD

# The tensor that each module writes.
RESULT_OF = {
    **{name: f"attention.{name}" for name in PROJECTIONS},
    "attention_output": "attention.projection",
    "attention_norm": "attention.norm",
    "ffn_in": "ffn.preactivation",
    "ffn_out": "ffn.projection",
    "ffn_norm": "ffn.norm",
}
DENSE = tuple(module for module in RESULT_OF if not module.endswith("norm"))

_BLOCKS = (("attention",), ("ffn",), ("attention", "ffn"))
_ACTIVATION_NAMES = {
    "gelu_erf": "GELU's erf form",
    "gelu_tanh": "GELU's tanh form",
    "relu": "ReLU",
    "identity": "missing",
    "swish": "swish",
}


@dataclass(frozen=True)
class Scene:
    """What a fault may depend on. `initial` is what a layer's parameters held before loading, where known."""

    config: BertConfig
    initial: Mapping[str, Array] = field(default_factory=dict)
    unused: frozenset[str] = frozenset()  # The parameters that got no gradient.

    @property
    def head_size(self) -> int:
        return self.config.hidden_size // self.config.num_attention_heads


Suspects = Callable[[Scene], Iterable[Fault | Family]]


@dataclass(frozen=True)
class Known:
    """`suspects` are replayed in a diagnosis, simplest first. `blind-spots` plants `example`, or else the first."""

    remedy: str
    suspects: Suspects
    example: Callable[[Scene], Fault] | None = None

    def planted(self, scene: Scene) -> Fault | None:
        first = self.example(scene) if self.example else next(iter(self.suspects(scene)), None)
        return first.example if isinstance(first, Family) else first


def _eps(scene: Scene) -> Iterator[Family]:
    expected = scene.config.layer_norm_eps
    usual = tuple(value for value in (1e-5, 1e-12, 1e-6, 1e-8, 1e-3) if value != expected)
    for blocks in _BLOCKS:

        def at(eps: float, blocks: Sequence[str] = blocks) -> Fault:
            wrong = {f"{block}_norm": eps for block in blocks}
            return Fault(
                f"LayerNorm's eps is {number(eps)}, expected {number(expected)}",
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


def _transposed(scene: Scene) -> Iterator[Fault]:
    square = DENSE if scene.config.hidden_size == scene.config.intermediate_size else DENSE[:4]
    for modules in (*zip(DENSE), PROJECTIONS, square):
        names = [f"{module}.weight" for module in modules]

        def transposed(weights: Mapping[str, Array], names: Sequence[str] = names) -> dict[str, Array]:
            return {name: weights[name].T.reshape(weights[name].shape) for name in names}

        def reshaped(weights: Mapping[str, Array], name: str = names[0]) -> dict[str, Array]:
            return {name: weights[name].reshape(weights[name].shape[::-1]).T}

        site = RESULT_OF[modules[0]]
        if modules[0] in square:
            yield in_weights(
                f"{_listed(names)} {'is' if len(names) == 1 else 'are'} transposed", site, transposed
            )
        else:
            for rewrite in (transposed, reshaped):
                yield in_weights(f"{names[0]} was reshaped where it had to be transposed", site, rewrite)


def _qkv_layout(scene: Scene) -> Iterator[Fault]:
    heads, rows = scene.config.num_attention_heads, np.arange(3 * scene.config.hidden_size)
    orders = {
        "Q, K and V are read as [heads, 3, d] from weights laid out as [3, heads, d]": rows.reshape(
            heads, 3, -1
        ),
        "Q, K and V are read as [3, heads, d] from weights laid out as [heads, 3, d]": rows.reshape(
            3, heads, -1
        ),
    }
    orders = {detail: order.swapaxes(0, 1).reshape(3, -1) for detail, order in orders.items()}
    for order in list(itertools.permutations(range(3)))[1:]:
        moved = [PROJECTIONS[index] for position, index in enumerate(order) if position != index]
        detail = f"{_listed(sorted(moved, key=PROJECTIONS.index))} are swapped"
        orders[detail if len(moved) == 2 else f"Q, K and V are in the order {_listed(moved)}"] = rows.reshape(
            3, -1
        )[list(order)]
    for kinds, (detail, picked) in itertools.product(
        (("weight", "bias"), ("weight",), ("bias",)), orders.items()
    ):

        def rewrite(
            weights: Mapping[str, Array], kinds: Sequence[str] = kinds, picked: Array = picked
        ) -> dict[str, Array]:
            fused = {
                kind: np.concatenate([weights[f"{name}.{kind}"] for name in PROJECTIONS]) for kind in kinds
            }
            return {
                f"{name}.{kind}": fused[kind][part]
                for kind in kinds
                for name, part in zip(PROJECTIONS, picked, strict=True)
            }

        first = next(
            (
                name
                for name, part, own in zip(PROJECTIONS, picked, rows.reshape(3, -1), strict=True)
                if (part != own).any()
            ),
            None,
        )
        if first:
            yield in_weights(
                detail if len(kinds) == 2 else f"{detail}, in the {kinds[0]} only", RESULT_OF[first], rewrite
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


def _bias_missing(_: Scene) -> Iterator[Fault]:
    singly = sorted(RESULT_OF, key=lambda module: module != "ffn_in")
    groups = (PROJECTIONS, DENSE[:4], DENSE[4:], DENSE, ("attention_norm", "ffn_norm"), tuple(RESULT_OF))
    for modules in (*zip(singly), *groups):
        names = [f"{module}.bias" for module in modules]

        def zeroed(weights: Mapping[str, Array], names: Sequence[str] = names) -> dict[str, Array]:
            return {name: np.zeros_like(weights[name]) for name in names}

        yield in_weights(
            f"{_listed(names)} {'is' if len(names) == 1 else 'are'} left out", RESULT_OF[modules[0]], zeroed
        )
    mix_ups = {
        "weight is used as its bias": {"bias": "weight"},
        "weight and bias are swapped": {"bias": "weight", "weight": "bias"},
    }
    for blocks, (words, sources) in itertools.product(_BLOCKS, mix_ups.items()):
        norms = [f"{block}_norm" for block in blocks]

        def mixed(
            weights: Mapping[str, Array], norms: Sequence[str] = norms, sources: Mapping[str, str] = sources
        ) -> dict[str, Array]:
            return {
                f"{norm}.{kind}": weights[f"{norm}.{source}"]
                for norm in norms
                for kind, source in sources.items()
            }

        owner = norms[0] if len(norms) == 1 else "Each norm"
        yield in_weights(f"{owner}'s {words}", RESULT_OF[norms[0]], mixed)


def _not_loaded(scene: Scene) -> Iterator[Fault]:
    """Only with a dense weight: a norm or a bias at its initial value cannot be told from a missing one."""
    modules = [*zip(DENSE), PROJECTIONS, DENSE[:4], DENSE[4:], DENSE, tuple(RESULT_OF)]
    groups = [
        [f"{module}.{kind}" for module in group for kind in kinds]
        for group in modules
        for kinds in (["weight"], ["weight", "bias"])
    ]
    for names in (sorted(scene.unused), *groups):
        dense = [module for module in DENSE if f"{module}.weight" in names]
        if dense and scene.initial.keys() >= set(names):

            def stale(weights: Mapping[str, Array], names: Sequence[str] = names) -> dict[str, Array]:
                return {name: scene.initial[name].astype(weights[name].dtype) for name in names}

            detail = f"The model computes with the initial values of {_listed(dense)}, not the loaded ones"
            yield replace(in_weights(detail, RESULT_OF[dense[0]], stale), rewrite=None)


def _fresh_weights(scene: Scene) -> Fault:
    size = scene.config.hidden_size
    initial = {"attention_output.weight": draws.normal(0, "initial", (size, size), 0.02)}
    return next(_not_loaded(replace(scene, initial=initial)))


def _gradient_scale(_: Scene) -> Iterator[Family]:
    for site in BACKWARD_ORDER[1:-1]:

        def at(factor: float, site: str = site) -> Fault:
            edit = changed(BACKWARD, [site], lambda gradient: gradient * factor)
            return Fault(
                f"The gradient of {site} is {factor:.4g} times what it should be", site, edit, BACKWARD
            )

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
        "Use the config's form: 'gelu' is erf for Hugging Face and tanh for MLPerf; see gelu's `approximate`",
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
        "PyTorch stores a Linear's weight as [out, in] and Paddle as [in, out]", _transposed
    ),
    "qkv-layout": Known(
        "Split the projection in the order of its rows: all of Q, then K, then V", _qkv_layout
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
        "Give every Linear and LayerNorm its bias, and load it; beta is the bias", _bias_missing
    ),
    "weights-not-loaded": Known(
        "Load after initialising, check for missing keys, and compute with the parameters, not with copies",
        _not_loaded,
        _fresh_weights,
    ),
    "dropout-active": Known(
        "Pass training=self.training to dropout, and call eval() on every module", _not_replayed, _dropout
    ),
    "gradient-scale": Known(
        "Check the factor in the custom backward, such as dropout's 1 / (1 - p)", _gradient_scale
    ),
    "non-finite": Known(
        "Look for a mask value or a sum beyond the dtype's range, 0 * inf, or a zero variance with a tiny eps",
        _not_replayed,
        _nan,
    ),
}


def number(value: float) -> str:
    """1e-5 rather than 1e-05."""
    return f"{value:.3g}".replace("e-0", "e-")


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
