"""One layer as an operation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bert_parity.encoders.core.operation import (
    Buffers,
    Call,
    Layout,
    Operation,
    Wanted,
    as_float,
    as_rows,
    checked_float,
    gradient_for,
)
from bert_parity.encoders.layer import float8, packing, steps
from bert_parity.encoders.layer.adapters import Adapters, AdapterSpec, bind_adapters
from bert_parity.encoders.layer.form import BERT_FORM, LayerForm
from bert_parity.encoders.layer.steps import Layer, LayerBatch, LayerSpec, LayerWeights
from bert_parity.encoders.recording import is_recording, observer
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import SITES, site
from bert_parity.kernels.core.float8 import FLOAT8, Float8Rows, storage_dtype
from bert_parity.kernels.core.views import narrow
from bert_parity.kernels.replay import repeat

_WEIGHT_NAMES = tuple(f"the layer's {name}" for name in LayerWeights._fields)
_WEIGHTS = slice(3, 3 + len(_WEIGHT_NAMES))
_ORIGINS = _WEIGHTS.stop + 1


@dataclass(frozen=True)
class EncoderLayer(LayerSpec, Operation):
    """(x, sequence table, additive mask or None, *LayerWeights) -> the output, in the shape of `x`.

    If its form needs positions, two more inputs follow, of which either may be None: the relative bias's
    table, and the origins of the rows, as in `Sequences`. Last come the down and up weights of each adapter.

    In float8 there are no adapters, and the output's `Float8Rows` are two more results. The inputs may end in
    those of `x`, and then in the copies of `float8.flattened`. Whatever is not given is made here.
    """

    dtype: str = "float32"
    recompute: bool = False
    """Save the inputs alone, and run forward again in backward."""
    form: LayerForm = BERT_FORM
    adapters: tuple[AdapterSpec, ...] = ()

    @staticmethod
    def of(spec: LayerSpec, form: LayerForm, dtype: str, recompute: bool = False) -> EncoderLayer:
        fields = spec.index, spec.heads, spec.activation, spec.eps, spec.hidden_dropout
        return EncoderLayer(*fields, spec.attention_dropout, spec.transposed, dtype, recompute, form)

    def __post_init__(self) -> None:
        if type(self.form) is not LayerForm:  # It has come from JSON.
            vars(self)["form"] = LayerForm(*self.form)
            vars(self)["adapters"] = tuple(AdapterSpec(*spec) for spec in self.adapters)
        if self.dtype == FLOAT8:
            float8.require_support(self.form, bool(self.adapters))
            vars(self)["results"], vars(self)["takes_absent_gradients"] = 3, True

    @property
    def _extras(self) -> int:
        """Where the inputs of adapters or of float8 start."""
        return _WEIGHTS.stop + 2 * self.form.needs_positions

    def inputs_to_save(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.dtype != FLOAT8 or len(inputs) == self._extras:
            return inputs
        return *inputs[: self._extras], None, None, *inputs[self._extras + 2 :]

    def _adapters(self, call: Call, layer: Layer, inputs: Buffers, wanted: Wanted = ()) -> Adapters:
        own = slice(self._extras, self._extras + 2 * len(self.adapters))
        bound = bind_adapters(call, self.index, layer.batch.sequences, self.adapters, inputs[own])
        return Adapters(call.ctx, bound, wanted[own])

    def _with_own_origins(self, inputs: Buffers) -> Buffers:
        """Those past the packed rows are never read, and their number would tell two scripts apart."""
        if not self.form.needs_positions or inputs[_ORIGINS] is None:
            return inputs
        origins = narrow(inputs[_ORIGINS], 0, 0, math.prod(inputs[0].shape[:-1]))
        return [*inputs[:_ORIGINS], origins, *inputs[_ORIGINS + 1 :]]

    def _weights(self, ctx: Context, inputs: Buffers, directions: Sequence[str]) -> tuple[LayerWeights, Any]:
        """Master weights are converted again in backward. A saved copy would undo FSDP's sharding."""
        given = LayerWeights(*inputs[_WEIGHTS])
        checked = [checked_float(ctx, name, x) for name, x in zip(_WEIGHT_NAMES, given, strict=True) if x]
        if self.dtype != FLOAT8:
            converted = iter(ops.convert_all(ctx, checked, self.dtype))
            return LayerWeights._make([weight and next(converted) for weight in given]), ops
        if not (matrices := inputs[self._extras + 2 :]):
            given, matrices = float8.round_weights(ctx, given, directions, self.transposed)
        return given, float8.Float8Products(given, matrices)

    def _prepare(self, call: Call, inputs: Buffers, *directions: str) -> tuple[Layer, Buffer]:
        ctx, (x, table, mask), given = call.ctx, inputs[:3], inputs[_WEIGHTS]
        relative_bias, origins = inputs[_WEIGHTS.stop : self._extras] or (None, None)
        if x.shape[-1:] != given[0].shape[-1:]:
            raise ValueError(f"hidden_states has shape {list(x.shape)}, expected [..., {given[0].shape[-1]}]")
        lengths = (x.shape[1], x.shape[1]) if len(x.shape) == 3 else None
        if mask is not None and lengths and mask.shape[-1:] != lengths[1:]:
            raise ValueError(
                f"attention_mask has shape {list(mask.shape)}, for a batch of {list(x.shape[:2])}"
            )
        if self.form.bucket_starts and relative_bias is None:
            raise ValueError("this layer needs the relative bias that its encoder holds; call the encoder")
        x = as_rows(ctx, "hidden_states", x, storage_dtype(self.dtype))
        weights, products = self._weights(ctx, inputs, directions)
        batch = LayerBatch(
            replace(packing.planned(table, x.shape[0]), origins=origins),
            call.key,
            packing.score_mask(call, mask, lengths),
            relative_bias and as_float(ctx, "the relative bias", relative_bias, relative_bias.dtype),
        )
        return Layer(self, weights, batch, self.form, products), x

    def _repeat(self, call: Call, what: Hashable, run: _Pass, inputs: Buffers) -> Buffers:
        """`run(self, call, inputs)`. On a device, all the layers of a stack share one script of launches."""
        if call.ctx.device is None or is_recording():
            return run(self, call, inputs)
        first = _as_first_layer(self)

        def run_first(ctx: Context, buffers: Buffers, key: Any) -> Buffers:
            return run(first, call._replace(ctx=ctx, key=key), buffers)

        return repeat(
            call.ctx, run_first, (first, what), inputs, call.key, first_site=site(self.index, SITES[0])
        )

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        return self._repeat(call, call.save, EncoderLayer._forward, self._with_own_origins(inputs))

    def _forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        layer, x = self._prepare(call, inputs, float8.FORWARD)
        if self.dtype == FLOAT8 and any(handed := inputs[self._extras : self._extras + 2]):
            layer.products.rows[x] = Float8Rows(*handed)
        observe = None if call.repeated else observer(call.ctx, self.index, "forward", layer.batch.sequences)
        save = call.save and not self.recompute
        adapters = self._adapters(call, layer, inputs)
        out, saved = steps.layer_forward(call.ctx, layer, x, save=save, observe=observe, adapters=adapters)
        if self.dtype == FLOAT8:
            saved = [layer.products.rows[out].values, layer.products.rows[out].scales, *saved]
        return out.reshape(*inputs[0].shape), *saved

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        def run(operation: EncoderLayer, call: Call, buffers: Buffers) -> Buffers:
            return operation._backward(
                call, buffers[: len(inputs)], buffers[len(inputs) : -1], buffers[-1], wanted
            )

        return self._repeat(call, tuple(wanted), run, [*self._with_own_origins(inputs), *saved, d_results[0]])

    def _backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_out: Buffer, wanted: Wanted
    ) -> Buffers:
        ctx = call.ctx
        layer, x = self._prepare(call, inputs, float8.BACKWARD, *[float8.FORWARD] * self.recompute)
        adapters = self._adapters(call, layer, inputs, wanted)
        if self.recompute:
            saved = steps.layer_forward(ctx, layer, x, save=True, adapters=adapters)[1]
        d_out = as_rows(ctx, "the output's gradient", d_out, x.dtype)
        observe = observer(ctx, self.index, "backward", layer.batch.sequences)
        found = steps.layer_backward(
            ctx, layer, x, saved, d_out, dtypes=wanted[_WEIGHTS], observe=observe, adapters=adapters
        )
        d_x = gradient_for(ctx, found.x, inputs[0].shape, wanted[0])
        own = (d_x, None, None, *found.weights, found.relative_bias, None)[: self._extras]
        return *own, *(adapters.gradients or [None] * (len(inputs) - len(own)))

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        shape, dtype, saved = inputs[0].shape, storage_dtype(self.dtype), {}
        rows = math.prod(shape[:-1])
        if save and not self.recompute:
            intermediate = LayerWeights(*inputs[_WEIGHTS]).ffn_out_weight.shape[0 if self.transposed else 1]
            saved = steps.saved_layouts(self.form, rows, shape[-1], intermediate, self.heads, dtype)
        results = Layout(shape, dtype), Layout((rows, shape[-1]), "uint8"), Layout((rows, 2), "float32")
        return [*results[: self.results], *(Layout(*layout) for layout in saved.values())]


_Pass = Callable[[Any, Call, Buffers], Buffers]


@functools.cache
def _as_first_layer(operation: EncoderLayer) -> EncoderLayer:
    return replace(operation, index=0)
