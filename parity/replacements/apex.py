"""apex's two attention modules."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios import draws
from bert_parity.kernels.core import dropout
from bert_parity.parity.core.arrays import Array, module_of
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.replacements import oracle
from bert_parity.parity.replacements.replacement import (
    SEEDED,
    Arrays,
    OracleResults,
    Replacement,
    Trial,
    draw_lengths,
    draw_parameter,
    require_keys,
)

MASKS = ("padding", "time", "additive", "none")

_EPS = 1e-5
_NORM = {
    "lyr_nrm_gamma_weights": "norm.weight",
    "lyr_nrm_beta_weights": "norm.bias",
    "lyr_nrm.weight": "norm.weight",
    "lyr_nrm.bias": "norm.bias",
}


@dataclass(frozen=True)
class _Apex(Replacement):
    class_name: ClassVar[str]
    sources: ClassVar[tuple[str, ...]]

    attention_mask: str = "padding"
    bias: bool = True
    norm_add: bool = False
    evaluation: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_mask == "additive" and (self.norm_add or "key" in self.sources):
            raise InputError("apex has an additive mask only for self-attention without --norm-add.")

    @property
    def keys(self) -> int:
        return self.length

    def require_measurable(self) -> None:
        super().require_measurable()
        require_keys(self.keys)

    def _layout(self) -> dict[str, tuple[str, ...]]:
        """Each parameter, with {} for "weight" or "bias", and the projections interleaved in each head."""
        raise NotImplementedError

    def _options(self) -> dict[str, bool]:
        return {}

    def _parameters(self) -> list[tuple[str, str, tuple[str, ...]]]:
        kinds = ("weight", "bias") if self.bias else ("weight",)
        layout = self._layout() | {"out_proj_{}": ("out",)}
        return [(name.format(kind), kind, parts) for kind in kinds for name, parts in layout.items()]

    def elements(self) -> int:
        scores = self.batch * self.heads * self.length * self.keys
        return 8 * self.width**2 + 6 * self.batch * (self.length + self.keys) * self.width + 4 * scores

    def inputs(self, settings: Settings, xp: ModuleType) -> Arrays:
        seed, width = settings.seed, self.width
        lengths = {"upstream": self.length, "query": self.length, "key": self.keys}
        given = {
            name: draws.normal(seed, name, (lengths[name], self.batch, width))
            for name in ("upstream", *self.sources)
        }
        for name, kind, parts in self._parameters():
            shape = (len(parts) * width, width)[: 1 + (kind == "weight")]
            given[name] = draw_parameter(seed, name, shape, width)
        if self.norm_add:
            for name in ("norm.weight", "norm.bias"):
                given[name] = draw_parameter(seed, name, (width,), width, gain=name == "norm.weight")
            given["faint"] = given["query"] * np.float32(_EPS**0.5)  # on which the norm's eps matters
        return given | self._mask(seed)

    def _mask(self, seed: int) -> Arrays:
        if self.attention_mask == "time":
            hidden = draws.uniform(seed, "mask", (self.length, self.keys)) < 0.4
            hidden[np.arange(self.length), np.arange(self.length) % self.keys] = False
            return {"mask": hidden}
        hidden = np.arange(self.keys) >= draw_lengths(seed, self.batch, self.keys)[:, None]
        if self.attention_mask == "additive":
            return {"mask": draws.normal(seed, "mask", hidden.shape) - np.float32(10000) * hidden}
        return {} if self.attention_mask == "none" else {"mask": hidden}

    def not_checked(self, settings: Settings) -> list[str]:
        notes = [f"masks other than --attention-mask {self.attention_mask}"]
        return notes + ([] if settings.dropout and not self.evaluation else ["dropout in training"])

    # The oracle, which is batch-major and has each projection apart.

    def truth(self, given: Mapping[str, Array], arithmetic: Exact, settings: Settings) -> OracleResults:
        inner, outer = self._factors(settings, arithmetic, module_of(given["query"]))
        attention = oracle.Attention(
            arithmetic, self._apart(given), self.heads, self._additive(given, arithmetic), inner
        )

        def forward(query: Array) -> Array:
            x = (
                oracle.norm(arithmetic, query, given["norm.weight"], given["norm.bias"], _EPS)
                if self.norm_add
                else query
            )
            key = given.get("key", x).swapaxes(0, 1)
            y = attention.forward(x.swapaxes(0, 1), key, key).swapaxes(0, 1)
            return arithmetic.rounded(query + arithmetic.rounded(y * outer)) if self.norm_add else y

        faint = {"forward/faint.output": forward(given["faint"])} if self.norm_add else {}
        truth = OracleResults({"forward/output": forward(given["query"])} | faint)
        dy = arithmetic.rounded(given["upstream"] * outer) if self.norm_add else given["upstream"]
        found = attention.backward(dy.swapaxes(0, 1))
        self._record_gradients(truth, given, arithmetic, found)
        for name, kind, parts in self._parameters():
            by_head = [found[f"{part}.{kind}"].reshape(self.heads, 1, self.head_size, -1) for part in parts]
            truth.values[f"backward/{name}"] = (
                module_of(dy).concatenate(by_head, 1).reshape(given[name].shape)
            )
            if kind == "bias" and parts == ("key",):
                truth.terms[f"backward/{name}"] = attention.terms["key.bias"]
        return truth

    def _record_gradients(
        self, truth: OracleResults, given: Mapping[str, Array], arithmetic: Exact, found: dict[str, Array]
    ) -> None:
        dquery, dkey = (
            found["query"].swapaxes(0, 1),
            arithmetic.rounded(found["key"] + found["value"]).swapaxes(0, 1),
        )
        if "key" in self.sources:
            truth.values["backward/key"] = dkey
        else:
            dquery = arithmetic.rounded(dquery + dkey)
        if self.norm_add:
            dquery, dgain, dshift = oracle.norm_backward(
                arithmetic, given["query"], given["norm.weight"], _EPS, dquery
            )
            truth.values |= {"backward/norm.weight": dgain, "backward/norm.bias": dshift}
            dquery = arithmetic.rounded(dquery + given["upstream"])
        truth.values["backward/query"] = dquery

    def _apart(self, given: Mapping[str, Array]) -> dict[str, Array]:
        weights = {}
        for name, kind, parts in self._parameters():
            by_head = given[name].reshape(self.heads, len(parts), self.head_size, -1)
            for index, part in enumerate(parts):
                weights[f"{part}.{kind}"] = by_head[:, index].reshape(self.width, *given[name].shape[1:])
        return weights

    def _additive(self, given: Mapping[str, Array], arithmetic: Exact) -> Array | None:
        if (mask := given.get("mask")) is None:
            return None
        if mask.dtype == bool:
            mask = module_of(given["query"]).asarray(np.where(mask, -np.inf, 0).astype(arithmetic.dtype))
        return mask if self.attention_mask == "time" else mask[:, None, None]

    def _factors(self, settings: Settings, arithmetic: Exact, xp: ModuleType) -> tuple[Array | None, Any]:
        """Dropout's, on the probabilities and on the output. The modules draw a batch as one sequence."""
        key, rate = settings.dropout_key, settings.dropout
        if not rate or self.evaluation:
            return None, 1.0
        sizes = self.batch * self.heads, self.length, self.keys
        inner = dropout.attention_keep(key, dropout.site(0, "attention"), rate, 0, *sizes, xp)
        tokens = self.length * self.batch
        outer = dropout.hidden_keep(key, dropout.site(0, "attention_output"), rate, 0, tokens, self.width, xp)
        inner, outer = (keep.astype(arithmetic.dtype) * dropout.keep_scale(rate) for keep in (inner, outer))
        return inner.reshape(self.batch, self.heads, *sizes[1:]), outer.reshape(self.length, self.batch, -1)

    # A target.

    def run(self, trial: Trial) -> Arrays:
        framework, settings = trial.framework, trial.settings
        build, impl = (
            trial.stand_in or getattr(trial.ours(), self.class_name),
            "default" if trial.plain else "fast",
        )
        module = build(
            self.width, self.heads, settings.dropout or 0.0, self.bias, self.norm_add, impl, **self._options()
        )
        framework.convert(module, settings.dtype)
        parameters = {_NORM.get(name, name): tensor for name, tensor in framework.parameters(module).items()}
        if unknown := [name for name in parameters if name not in trial.given]:
            raise InputError(f"It has parameters that apex's module has not: {', '.join(unknown)}.")
        seeded = {} if trial.stand_in else self._seeded(trial, module, parameters)
        self._load(trial, parameters)

        keyed = {"dropout_key": settings.dropout_key} if settings.dropout and not self.evaluation else {}
        leaves = {name: trial.tensor(name, differentiable=True) for name in self.sources}
        output = self._call(trial, module, leaves, keyed)
        results = {"forward/output": framework.array(output)}
        results |= {
            f"backward/{name}": found for name, found in trial.gradients(output, leaves | parameters).items()
        }
        if self.norm_add:
            with framework.running(gradients=False):
                faint = self._call(trial, module, leaves | {"query": trial.tensor("faint")}, keyed)
            results["forward/faint.output"] = framework.array(faint)
        return results | seeded

    def _load(self, trial: Trial, parameters: Mapping[str, Any]) -> None:
        for name, parameter in parameters.items():
            trial.framework.assign(parameter, trial.given[name])

    def _call(self, trial: Trial, module: Any, inputs: Mapping[str, Any], keyed: Mapping[str, int]) -> Any:
        name = "attn_mask" if self.attention_mask == "time" else "key_padding_mask"
        masks = {name: trial.tensor("mask")} if "mask" in trial.given else {}
        key = inputs.get("key", inputs["query"])
        return module(inputs["query"], key, key, is_training=not self.evaluation, **masks, **keyed)[0]

    def _seeded(self, trial: Trial, module: Any, parameters: Mapping[str, Any]) -> Arrays:
        """What follows from a seed, which both `impl` must share: weights, dropout and the next number."""
        framework, digest = trial.framework, hashlib.sha256()
        with framework.prepared(trial.settings.seed), framework.running(gradients=False):
            module.reset_parameters()
            for name in sorted(parameters):
                digest.update(framework.array(parameters[name]).tobytes())
            self._load(trial, parameters)
            output = self._call(trial, module, {name: trial.tensor(name) for name in self.sources}, {})
            following = trial.ours(".bridge").BRIDGE.dropout_key(output)
        number = framework.array(following) if framework.is_tensor(following) else np.array([following])
        return {
            f"{SEEDED}/weights": np.frombuffer(digest.digest(), np.uint8),
            f"{SEEDED}/output": framework.array(output),
            f"{SEEDED}/generator": number.view(np.uint8),
        }


@dataclass(frozen=True)
class SelfAttention(_Apex):
    name, class_name, sources = "self-attention", "SelfMultiheadAttn", ("query",)

    separate_qkv: bool = False

    def _layout(self) -> dict[str, tuple[str, ...]]:
        if self.separate_qkv:
            return {"q_{}": ("query",), "k_{}": ("key",), "v_{}": ("value",)}
        return {"in_proj_{}": ("query", "key", "value")}

    def _options(self) -> dict[str, bool]:
        return {"separate_qkv_params": self.separate_qkv, "mask_additive": self.attention_mask == "additive"}


@dataclass(frozen=True)
class EncdecAttention(_Apex):
    name, class_name, sources = "encdec-attention", "EncdecMultiheadAttn", ("query", "key")

    source_length: int | None = None

    @property
    def keys(self) -> int:
        return self.source_length or self.length

    def _layout(self) -> dict[str, tuple[str, ...]]:
        return {"in_proj_{}_q": ("query",), "in_proj_{}_kv": ("key", "value")}
