"""A floor under the allowances that a user's reference model gives.

In float32, correct implementations differ several times over in how exact they are: in the order of their
sums, their erf and their softmax's gradient. A reference that happens to be among the best would fail the
others. In half precision that holds only for the embeddings, whose gradients may be running sums.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.core.comparison import Allowance
from bert_parity.parity.core.tensors import CHAIN, Key
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.verdict.references import Expectations, Reference

_Floors = dict[Key, tuple[Allowance, float]]  # With the size of the tensor that each was measured on.


class FlooredReference:
    """The values of `model`, each allowed at least what `oracle` allows the same tensor of BERT.

    Where the model's tensor is smaller than BERT's, so is the floor. `trace` is the model's own.
    """

    def __init__(self, model: Reference, oracle: Reference, trace: Tensors) -> None:
        self._model, self._oracle, self._trace = model, oracle, trace
        self._in_layers = trace.header.dtype == "float32"

    def feeds(self) -> Iterator[tuple[Key, np.ndarray]]:
        return self._model.feeds()

    def stack(self, case: str) -> Iterator[Expectations]:
        floors = _floors(self._of_bert(case))
        return (_raised(expectations, floors) for expectations in self._model.stack(case))

    def isolated(self, layer: int, traces: Mapping[str, Tensors]) -> Iterator[tuple[Expectations, list[str]]]:
        alone = self._oracle.isolated(layer, {"": self._trace}) if self._in_layers else ()
        floors = _floors(found for found, _ in alone)
        for expectations, names in self._model.isolated(layer, traces):
            yield _raised(expectations, floors), names

    def outer(self, trace: Tensors, case: str) -> Expectations:
        return self._model.outer(trace, case)

    def _of_bert(self, case: str) -> Iterator[Expectations]:
        if self._in_layers:
            yield from self._oracle.stack(case)
        if case == CHAIN and self._trace.header.embedded:
            yield self._oracle.outer(self._trace, case)


def _floors(layers: Iterable[Expectations]) -> _Floors:
    floors: _Floors = {}
    with contextlib.suppress(InputError):  # BERT may overflow where a variant does not.
        for expectations in layers:
            floors |= {key: (item.allowance, item.magnitude) for key, item in expectations.items()}
    return floors


def _raised(expectations: Expectations, floors: _Floors) -> Expectations:
    raised = dict(expectations)
    for key in expectations.keys() & floors.keys():
        # The key bias's gradient is zero in theory, and its terms are as large as the query bias's.
        twin = key._replace(name="query.bias") if key.name == "key.bias" else key
        share = expectations.get(twin, expectations[key]).magnitude / (floors[twin][1] or math.inf)
        own, floor = expectations[key].allowance, floors[key][0].scaled(min(share, 1.0))
        allowance = Allowance(own.rtol, max(own.atol, floor.atol), max(own.rms or 0.0, floor.rms or 0.0))
        raised[key] = replace(expectations[key], allowance=allowance)
    return raised
