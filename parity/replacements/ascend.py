"""Ascend's attention op. With dropout it runs twice: drawing its own mask, and replaying another."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from bert_parity.encoders.compat.ascend import INPUTS, RESULTS, plain_attention
from bert_parity.fixtures.scenarios import draws
from bert_parity.kernels.core import keep_bits
from bert_parity.parity.core.arrays import Array, module_of
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.replacements import oracle
from bert_parity.parity.replacements.replacement import (
    Arrays,
    OracleResults,
    Replacement,
    Trial,
    draw_lengths,
    draw_parameter,
    require_keys,
)

_PARAMETERS = {
    f"{name}_{kind}": f"{name.removesuffix('_proj')}.{kind}"
    for kind in ("weight", "bias")
    for name in (*oracle.PROJECTIONS, "out_proj")
}
_REPLAYED = "replayed."


@dataclass(frozen=True)
class NpuAttention(Replacement):
    name = "npu-attention"

    source_length: int | None = None
    bias: bool = True
    float_softmax: bool = True

    @property
    def _scores(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.length, self.source_length or self.length

    def require_measurable(self) -> None:
        super().require_measurable()
        require_keys(self._scores[3])

    def _runs(self, settings: Settings) -> tuple[str, ...]:
        return ("", _REPLAYED) if settings.dropout else ("",)

    def _factors(self, bits: np.ndarray, settings: Settings) -> np.ndarray:
        return keep_bits.unpack(bits, self._scores) / (1 - (settings.dropout or 0.0))

    def elements(self) -> int:
        batch, heads, queries, keys = self._scores
        return (
            12 * self.width**2
            + 12 * batch * (queries + keys) * self.width
            + 8 * batch * heads * queries * keys
        )

    def inputs(self, settings: Settings, xp: ModuleType) -> Arrays:
        seed, rate, width, keys = settings.seed, settings.dropout or 0.0, self.width, self._scores[3]
        lengths = {"upstream": self.length, "query": self.length, "key": keys, "value": keys}
        given = {
            name: draws.normal(seed, name, (self.batch * length, width)) for name, length in lengths.items()
        }
        for name in _PARAMETERS:
            if name.endswith("weight") or self.bias:
                given[name] = draw_parameter(seed, name, (width,) * (1 + name.endswith("weight")), width)
        hidden = np.arange(keys) >= draw_lengths(seed, self.batch, keys)[:, None, None, None]
        return given | {
            "attn_mask": draws.normal(seed, "mask", self._scores) - np.float32(10000) * hidden,
            "bits": keep_bits.pack(keep_bits.draw_keep(settings.dropout_key, rate, self._scores)),
            f"{_REPLAYED}bits": keep_bits.pack(draws.uniform(seed, "bits", self._scores) >= rate),
        }

    def not_checked(self, settings: Settings) -> list[str]:
        return [] if settings.dropout else ["dropout and its replay"]

    def truth(self, given: Mapping[str, Array], arithmetic: Exact, settings: Settings) -> OracleResults:
        truth, xp = OracleResults(), module_of(given["query"])
        weights = {role: given[name] for name, role in _PARAMETERS.items() if name in given}
        *sources, upstream = (
            given[name].reshape(self.batch, -1, self.width) for name in (*oracle.PROJECTIONS, "upstream")
        )
        for run in self._runs(settings):
            bits = given[f"{run}bits"]
            factors = xp.asarray(self._factors(bits, settings).astype(arithmetic.dtype))
            attention = oracle.Attention(arithmetic, weights, self.heads, given["attn_mask"], factors)
            y = oracle.rows(attention.forward(*sources))
            inner = (attention.seen[name] for name in (*oracle.PROJECTIONS, "probabilities", "dropped"))
            results = y, bits, *inner, oracle.rows(attention.seen["context"])
            truth.values |= {
                f"forward/{run}{name}": value for name, value in zip(RESULTS, results, strict=True)
            }
            found = attention.backward(upstream)
            truth.values |= {f"backward/{run}{name}": oracle.rows(found[name]) for name in oracle.PROJECTIONS}
            truth.values |= {
                f"backward/{run}{name}": found[role] for name, role in _PARAMETERS.items() if name in given
            }
            truth.terms[f"backward/{run}key_bias"] = attention.terms["key.bias"]
        return truth

    def run(self, trial: Trial) -> Arrays:
        results: Arrays = {}
        for run in self._runs(trial.settings):
            names = [name for name in (*oracle.PROJECTIONS, *_PARAMETERS) if name in trial.given]
            leaves = {name: trial.tensor(name, differentiable=True) for name in names}
            outputs = self._call(trial, leaves | {"attn_mask": trial.tensor("attn_mask")}, run)
            for name, output in zip(RESULTS, outputs, strict=True):
                results[f"forward/{run}{name}"] = trial.framework.array(output)
            results |= {
                f"backward/{run}{name}": found for name, found in trial.gradients(outputs[0], leaves).items()
            }
        return results

    def _call(self, trial: Trial, tensors: dict[str, Array], run: str) -> tuple[Array, ...]:
        settings = trial.settings
        if run or trial.plain:
            tensors["dropout_mask"] = trial.tensor(f"{run}bits")
        inputs = [tensors.get(name) for name in INPUTS]
        if trial.plain:
            factors = trial.framework.tensor(
                self._factors(trial.given[f"{run}bits"], settings).astype(np.float32)
            )
            return plain_attention(trial.ours(".algebra").ALGEBRA, inputs, factors, self.float_softmax)
        function = trial.stand_in or trial.ours().multi_head_attention
        keyed = {"dropout_key": settings.dropout_key} if settings.dropout and not run else {}
        sizes = self.heads, self.head_size, self._scores[3], self.length
        return function(*inputs, *sizes, settings.dropout or 0.0, self.float_softmax, **keyed)
