"""What the flags of an MLPerf config mean: the mask's convention, and each parameter's name and layout."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bert_parity.encoders.layer.form import BERT_FORM, LayerForm, form_of
from bert_parity.encoders.layer.stack import Convention
from bert_parity.encoders.layer.steps import LayerSpec, LayerWeights
from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.architecture import Architecture, NormOrder
from bert_parity.fixtures.model.config import BertConfig, resolve_config
from bert_parity.fixtures.model.families import architecture_of
from bert_parity.kernels.ops.attention import MAX_HEAD_SIZE

FLAGS = (
    *("unpad", "unpad_fmha", "pad", "pad_fmha", "fused_mha", "enable_stream", "unpad_embed"),
    *("fused_bias_fc", "weight_transpose", "fused_dropout_add_ln", "fused_gemm_gelu"),
    # These choose between upstream kernels that compute the same thing.
    *("fused_bias_mha", "fused_gelu_bias", "fused_dropout_add", "unpad_fmha_mke_opt"),
    *("fuse_mask", "fuse_scale", "fuse_qkv", "fuse_dropout", "apex_softmax"),
)

PROJECTIONS = ("query", "key", "value")

# The dotted names of a weight and its bias.
_Names = tuple[str, str]


def _module(path: str) -> _Names:
    return f"{path}.weight", f"{path}.bias"


def _norm(*paths: str) -> list[_Names]:
    return [*map(_module, paths), *((f"{path}.gamma", f"{path}.beta") for path in paths)]


def _apex(name: str) -> _Names:
    return f"attention.multi_head_attention.{name}_weight", f"attention.multi_head_attention.{name}_bias"


def _fused(owner: str, part: str) -> _Names:
    return f"attention.{owner}.W{part}", f"attention.{owner}.B{part}"


_NORMS = ("LayerNorm", "layer_norm", "fused_dropout_add_ln")

# Every name that a role has had upstream. Loading accepts them all.
_KNOWN: dict[str, list[_Names]] = {
    "qkv": [_fused("self", "qkv"), _fused("fmha", "qkv")],
    **{
        role: [_module(f"attention.self.{role}"), _fused("self", role[0]), _apex(role[0])]
        for role in PROJECTIONS
    },
    "attention_output": [_module("attention.output.dense"), _apex("out_proj")],
    "attention_norm": _norm(*(f"attention.output.{name}" for name in _NORMS), "attention.layer_norm"),
    "ffn_in": [_module("intermediate.dense"), ("intermediate.dense.weight1", "intermediate.dense.bias1")],
    "ffn_out": [_module("output.dense"), ("intermediate.dense.weight2", "intermediate.dense.bias2")],
    "ffn_norm": _norm(*(f"output.{name}" for name in _NORMS)),
}

# Upstream has no pre-norm and no gate. These take the places of a role of BERT's, under names of their own.
_PRE_NORMS = {"attention_norm": _module("attention.prenorm"), "ffn_norm": _module("intermediate.prenorm")}
_GATED = {"ffn_in": _module("intermediate.gate_up")}


class Slot(NamedTuple):
    """A weight and its bias, which belong to the module at `path` inside a layer."""

    role: str
    path: tuple[str, ...]
    weight: str
    bias: str | None
    shape: tuple[int, ...]
    """The weight's shape as stored."""
    width: int
    """The bias's size."""

    @property
    def names(self) -> list[str]:
        return [".".join((*self.path, name)) for name in (self.weight, self.bias) if name]


@dataclass(frozen=True)
class Blueprint:
    """How to build and call an encoder."""

    config: BertConfig
    flags: frozenset[str]
    """Those that are on."""
    convention: Convention
    slots: tuple[Slot, ...]
    """In the order of `LayerWeights`, with query, key and value in place of qkv where they are apart."""
    transposed: bool
    form: LayerForm = BERT_FORM
    """That of the layer for which `at` made this."""

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.config)

    def at(self, index: int) -> Blueprint:
        """For one layer."""
        form = form_of(self.architecture, index, self.config.hidden_size // self.config.num_attention_heads)
        if form.attention_norm != "none":
            return replace(self, form=form)
        slots = tuple(slot for slot in self.slots if slot.role != "attention_norm")
        return replace(self, form=form, slots=slots)

    def with_absent_norm(self, tensors: list[Any]) -> list[Any]:
        """The tensors of a layer's slots, with None in the places of a norm that it lacks."""
        if self.form.attention_norm != "none":
            return tensors
        at = LayerWeights._fields.index("attention_norm_weight")
        return [*tensors[:at], None, None, *tensors[at:]]

    def layer_spec(self, index: int) -> LayerSpec:
        config = self.config
        rates = config.hidden_dropout_prob, config.attention_probs_dropout_prob
        return LayerSpec(
            index,
            config.num_attention_heads,
            config.hidden_act,
            config.layer_norm_eps,
            *rates,
            self.transposed,
        )


def _read(config: Any) -> tuple[BertConfig, frozenset[str], bool]:
    """The checked config, the flags that are on, and whether any is attached at all."""
    resolved = resolve_config(config)
    architecture = architecture_of(resolved)
    if getattr(resolved, "mlp_dropout", 0):
        raise InputError("the fused encoder does not implement mlp_dropout. Set it to 0.")
    if (size := resolved.hidden_size // resolved.num_attention_heads) > MAX_HEAD_SIZE:
        raise InputError(f"heads of {size} elements exceed the limit of {MAX_HEAD_SIZE}. Use more heads.")
    fields = config if isinstance(config, dict) else vars(config)
    attached = {name: fields[name] for name in FLAGS if name in fields}
    if attached and (beyond := architecture.beyond_bert):
        raise InputError(
            f"the flag {next(iter(attached))} is for BERT's layers, but these have {beyond[0]}. Leave it out."
        )
    for name, value in attached.items():
        if value not in (None, False, True):
            raise InputError(f"the flag {name} is {value!r}. Give true or false.")
    flags = frozenset(name for name, value in attached.items() if value)
    if "unpad_fmha" in flags and not flags & {"unpad", "pad_fmha"}:
        raise InputError("unpad_fmha works on packed tokens. Set unpad as well.")
    return resolved, flags, bool(attached)


def _slots(config: BertConfig, names: dict[str, _Names], in_out: Sequence[str] = ()) -> tuple[Slot, ...]:
    hidden, wide, architecture = config.hidden_size, config.intermediate_size, architecture_of(config)
    attention, ffn = architecture.blocks
    names = (
        names | (_PRE_NORMS if ffn.order is NormOrder.PRE else {}) | (_GATED if architecture.is_gated else {})
    )
    described = {"qkv": attention.inputs[0], "attention_norm": attention.norm}
    described |= {"ffn_in": ffn.inputs[0], "ffn_norm": ffn.norm}
    shapes: dict[str, tuple[int, ...]] = {
        "qkv": (3 * hidden, hidden),
        "ffn_in": (len(ffn.inputs) * wide, hidden),
    }
    shapes |= {"ffn_out": (hidden, wide), "attention_norm": (hidden,), "ffn_norm": (hidden,)}
    slots = []
    for role in (role for role in _KNOWN if role in names):
        *path, weight = names[role][0].split(".")
        shape = shapes.get(role, (hidden, hidden))
        stored = shape[::-1] if role in in_out else shape
        has_bias = (described.get(role) or architecture.roles[role]).has_bias
        bias = names[role][1].split(".")[-1] if has_bias else None
        slots.append(Slot(role, tuple(path), weight, bias, stored, shape[0]))
    return tuple(slots)


def _usual_names(fused: bool) -> dict[str, _Names]:
    absent = PROJECTIONS if fused else ("qkv",)
    return {role: names[0] for role, names in _KNOWN.items() if role not in absent}


def pytorch_blueprint(given: Any) -> Blueprint:
    config, flags, attached = _read(given)
    names = _usual_names(fused=not attached or bool(flags & {"pad_fmha", "unpad_fmha"}))
    if "fused_mha" in flags and "qkv" not in names:
        if "unpad" in flags:
            raise InputError("fused_mha takes padded batches, and unpad packs them. Turn one of them off.")
        names |= {role: _apex(role[0]) for role in PROJECTIONS}
        names |= {"attention_output": _apex("out_proj"), "attention_norm": _module("attention.layer_norm")}
    if "fused_gemm_gelu" in flags:
        names |= {"ffn_in": _KNOWN["ffn_in"][1], "ffn_out": _KNOWN["ffn_out"][1]}
    convention: Convention = "either"
    if attached:
        convention = "offsets" if "pad_fmha" in flags else "keep" if "unpad" in flags else "additive"
    return Blueprint(config, flags, convention, _slots(config, names), transposed=False)


def paddle_blueprint(given: Any) -> Blueprint:
    config, flags, attached = _read(given)
    if "pad_fmha" in flags:
        raise InputError("MLPerf's Paddle encoder has no pad_fmha. Turn it off, and call forward_packed.")
    if "unpad_embed" in flags and "unpad" not in flags:
        raise InputError("unpad_embed means that the input arrives packed. Set unpad as well.")
    names = _usual_names(fused=not attached or "unpad_fmha" in flags)
    if "qkv" in names:
        names["qkv"] = _fused("fmha", "qkv")
    norm = "fused_dropout_add_ln" if "fused_dropout_add_ln" in flags else "layer_norm"
    names |= {"attention_norm": _module(f"attention.output.{norm}"), "ffn_norm": _module(f"output.{norm}")}
    transposed = not flags >= {"fused_bias_fc", "weight_transpose"}
    in_out = ("ffn_in", "ffn_out") if transposed else ()
    convention: Convention = "either" if not attached else "keep" if "unpad" in flags else "additive"
    return Blueprint(config, flags, convention, _slots(config, names, in_out), transposed)


def projections_together(tensors: list[Any]) -> list[Any]:
    """A layer's tensors, given in the order of its slots, with any separate Q, K and V weights first."""
    if len(tensors) == len(LayerWeights._fields):
        return tensors
    return [*tensors[0:6:2], *tensors[1:6:2], *tensors[6:]]


def join_projections(tensors: list[Any], join: Callable[[list[Any]], Any]) -> list[Any]:
    """A layer's tensors, given in the order of its slots, as `LayerWeights`."""
    if len(tensors) == len(LayerWeights._fields):
        return tensors
    return [join(tensors[0:6:2]), join(tensors[1:6:2]), *tensors[6:]]


def adopt_names(
    state: MutableMapping[str, Any],
    prefix: str,
    slots: Sequence[Slot],
    join: Callable[[list[Any]], Any],
    split: Callable[[Any], Sequence[Any]],
) -> None:
    """Rename one layer's entries of a state dict, in place, from any of upstream's names to those of `slots`.

    `join` makes a QKV weight or bias from its three parts, and `split` does the reverse. What is incomplete
    is left as it is, for the framework to report.
    """
    for kind in (0, 1) if slots else ():
        found = {
            role: keys
            for role, known in _KNOWN.items()
            if (keys := [prefix + names[kind] for names in known if prefix + names[kind] in state])
        }
        values = {role: state[keys[0]] for role, keys in found.items()}
        # Upstream saves Wqkv together with its views Wq, Wk and Wv, and computes with Wqkv.
        if "qkv" in values:
            values |= zip(PROJECTIONS, split(values["qkv"]), strict=False)
        elif all(role in values for role in PROJECTIONS) and slots[0].role == "qkv":
            values["qkv"] = join([values[role] for role in PROJECTIONS])
        for slot in slots:
            # A gate or a pre-norm computes something else with what was stored for BERT's module.
            is_berts = any(slot.names[0] == names[0] for names in _KNOWN[slot.role])
            if slot.role not in values or not is_berts or kind == len(slot.names):
                continue
            for role in ("qkv", *PROJECTIONS) if slot.role in ("qkv", *PROJECTIONS) else (slot.role,):
                for key in found.pop(role, ()):
                    del state[key]
            state[prefix + slot.names[kind]] = values[slot.role]
