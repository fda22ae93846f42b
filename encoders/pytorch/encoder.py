"""MLPerf's PyTorch `BertEncoder` on the fused kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from bert_parity.encoders.compat import mlperf
from bert_parity.encoders.compat.mlperf import Blueprint, Slot
from bert_parity.encoders.core.operation import checked_dtype
from bert_parity.encoders.layer import stack
from bert_parity.encoders.layer.form import LayerForm
from bert_parity.encoders.layer.packing import index_mask
from bert_parity.encoders.layer.stack import (
    NO_STACK_WEIGHTS,
    Batch,
    Convention,
    Outputs,
    Request,
    StackWeights,
)
from bert_parity.encoders.model import calls
from bert_parity.encoders.model.plain import PlainLayers, plain_layers
from bert_parity.encoders.pytorch.bridge import BRIDGE
from bert_parity.encoders.pytorch.capture import Replay
from bert_parity.encoders.pytorch.memory import dtype_name

_FILLER_MULTIPLE = 16
_HIDDEN = -10000.0


class FusedProjections(nn.Module):
    """Holds `Wqkv` and `Bqkv`. They are parameters, and assigning a plain tensor replaces their data."""

    Wqkv: nn.Parameter
    Bqkv: nn.Parameter

    def __setattr__(self, name: str, value: Any) -> None:
        current = self.__dict__.get("_parameters", {}).get(name)
        if current is None or isinstance(value, nn.Parameter) or not isinstance(value, torch.Tensor):
            super().__setattr__(name, value)
        elif value.shape != current.shape:
            raise ValueError(f"{name} has shape {list(current.shape)}, not {list(value.shape)}")
        elif current.is_meta:
            super().__setattr__(name, nn.Parameter(value.detach(), current.requires_grad))
        else:
            current.grad, current.data = None, value.detach()

    # Upstream's names for the three parts, as views.
    Wq = property(lambda self: self.Wqkv.chunk(3)[0])
    Wk = property(lambda self: self.Wqkv.chunk(3)[1])
    Wv = property(lambda self: self.Wqkv.chunk(3)[2])
    Bq = property(lambda self: self.Bqkv.chunk(3)[0])
    Bk = property(lambda self: self.Bqkv.chunk(3)[1])
    Bv = property(lambda self: self.Bqkv.chunk(3)[2])


def _holder(slot: Slot, eps: float) -> nn.Module:
    """Stock classes where upstream has them, since initialisers and optimiser groups go by type."""
    if slot.weight != "weight":
        return FusedProjections() if slot.role == "qkv" else nn.Module()
    if len(slot.shape) == 1:
        return nn.LayerNorm(slot.width, eps, bias=bool(slot.bias), device="meta")
    return nn.Linear(slot.shape[1], slot.shape[0], bias=bool(slot.bias), device="meta")


def _refuse_replaced(name: str, module: nn.Module) -> NoReturn:
    raise TypeError(
        f"{name} is a {type(module).__name__}, which the fused layer would not call. "
        "Merge adapters into the weights, and wrap whole layers only"
    )


def _slot_tensors(layer: BertLayer) -> list[Any]:
    """Each slot's weight and bias. Sharding and `functional_call` swap them, so nothing is cached."""
    tensors: list[Any] = []
    for slot in layer._blueprint.slots:
        owner: Any = layer._lender[0] if layer._lender else layer
        for name in slot.path:
            owner = owner._modules[name]
        if slot.weight == "weight" and not isinstance(owner, (nn.Linear, nn.LayerNorm)):
            _refuse_replaced(".".join(slot.path), owner)
        own = owner._parameters  # Several times faster than getattr, which finds what stands in for one.
        for key in (slot.weight, slot.bias):
            tensors.append(own[key] if key in own and key not in vars(owner) else key and getattr(owner, key))
    return layer._blueprint.with_absent_norm(tensors)


class BertLayer(nn.Module):
    """One layer, which is one autograd node. This is the class for FSDP to wrap."""

    _lender: tuple[BertLayer, ...] = ()
    """The earlier layer whose parameters this one shares, as in ALBERT. A tuple is no submodule."""

    def __init__(self, config: Any, index: int = 0, _lender: BertLayer | None = None) -> None:
        super().__init__()
        blueprint = config if isinstance(config, Blueprint) else mlperf.pytorch_blueprint(config)
        self._blueprint, self.spec = blueprint.at(index), blueprint.layer_spec(index)
        if _lender is not None:
            self._lender = (_lender,)
        for slot in self._own_slots:
            owner: nn.Module = self
            for depth, name in enumerate(slot.path, start=1):
                if not hasattr(owner, name):
                    owner.add_module(
                        name, _holder(slot, self.spec.eps) if depth == len(slot.path) else nn.Module()
                    )
                owner = getattr(owner, name)
            owner.register_parameter(slot.weight, nn.Parameter(torch.empty(slot.shape)))
            if slot.bias:
                owner.register_parameter(slot.bias, nn.Parameter(torch.empty(slot.width)))
        self.reset_parameters()

    @property
    def form(self) -> LayerForm:
        return self._blueprint.form

    @property
    def _own_slots(self) -> Sequence[Slot]:
        return () if self._lender else self._blueprint.slots

    def reset_parameters(self) -> None:
        for slot in self._own_slots:
            weight, *biases = map(self.get_parameter, slot.names)
            for bias in biases:
                nn.init.zeros_(bias)
            if len(slot.shape) == 1:
                nn.init.ones_(weight)
            else:
                nn.init.normal_(weight, std=self._blueprint.config.initializer_range)

    def forward(
        self, hidden_states: torch.Tensor, attention_mask: torch.Tensor | Batch | None = None
    ) -> torch.Tensor:
        """Alone, a layer takes and returns [B, S, H]. An encoder passes it packed rows and their `Batch`."""
        if isinstance(attention_mask, Batch):
            return self._run(hidden_states, attention_mask)
        request = Request(self._blueprint.convention, "last", BRIDGE.compute_dtype(hidden_states))
        key = stack.draw_key(BRIDGE, [self], hidden_states, None)
        return _encode(self._blueprint, [self._run], [], hidden_states, attention_mask, request, key)[0]

    def _run(self, x: torch.Tensor, batch: Batch) -> torch.Tensor:
        weights = mlperf.join_projections(_slot_tensors(self), torch.cat)
        return stack.apply_layer(BRIDGE, self.spec, weights, self.training, x, batch, self.form)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        mlperf.adopt_names(state_dict, prefix, self._own_slots, torch.cat, lambda qkv: qkv.chunk(3))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"heads={self.spec.heads}, activation={self.spec.activation}"


_LAYER_FORWARD = BertLayer.forward


def _is_watched(layer: nn.Module) -> bool:
    """Whether calling it does more than `BertLayer.forward`."""
    return bool(
        type(layer) is not BertLayer
        or BertLayer.forward is not _LAYER_FORWARD
        or "forward" in vars(layer)
        or layer._compiled_call_impl
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )


def _plain_layers(layers: Sequence[Any], shared: StackWeights) -> PlainLayers | None:
    if not layers or nn.modules.module._has_any_global_hook() or any(map(_is_watched, layers)):
        return None
    weights = [mlperf.projections_together(_slot_tensors(layer)) for layer in layers]
    return plain_layers(layers, weights, shared) if len(set(map(len, weights))) == 1 else None


def _encode(
    blueprint: Blueprint,
    layers: Sequence[Callable[..., torch.Tensor]],
    modules: Sequence[nn.Module],
    hidden: torch.Tensor,
    mask: torch.Tensor | None,
    request: Request,
    key: Any,
    shared: StackWeights = NO_STACK_WEIGHTS,
) -> list[torch.Tensor]:
    flags = blueprint.flags
    if request.convention != "keep" or "unpad_fmha" in flags or mask is None:
        return calls.encode(
            BRIDGE, layers, lambda: _plain_layers(modules, shared), hidden, mask, request, key, shared
        )
    # Upstream's older paths compute padded rows too: all under `pad`, and otherwise up to a multiple of 16.
    packing = index_mask(BRIDGE, mask, hidden, either=False)
    keep = packing.to_padded >= 0
    computed = None
    if "pad" not in flags:
        positions = torch.arange(keep.shape[1], device=keep.device)
        ends = (keep * (positions + 1)).amax(1, keepdim=True)
        computed = positions // _FILLER_MULTIPLE * _FILLER_MULTIPLE < ends
    x, batch = stack.arrange(BRIDGE, hidden, computed, request, key)
    return stack.run_layers(BRIDGE, layers, x, batch._replace(score_mask=~keep * _HIDDEN), request.outputs)


class BertEncoder(nn.Module):
    """A stack of fused layers, with MLPerf's signature and parameter names.

    `config` is a `BertConfig`, with or without MLPerf's flags, or Hugging Face's for any family that the
    harness knows. The kernels compute in `compute_dtype` if that is set, else in autocast's dtype, else in
    the input's. Outputs have the input's dtype and gradients their parameter's.
    """

    def __init__(self, config: Any, *, compute_dtype: torch.dtype | str | None = None) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = compute_dtype
        self._blueprint = mlperf.pytorch_blueprint(config)
        resolved, architecture = self._blueprint.config, self._blueprint.architecture
        self.layer = nn.ModuleList()
        for index in range(resolved.num_hidden_layers):
            owner = architecture.owner_of_layer(index)
            lender: Any = self.layer[owner] if owner < index else None
            self.layer.append(BertLayer(self._blueprint, index, lender))
        if role := architecture.relative_bias:
            buckets, heads = role.shapes(resolved)[role.weight]
            self.relative_bias = nn.Embedding(buckets, heads)
            nn.init.normal_(self.relative_bias.weight, std=resolved.initializer_range)
        if role := architecture.final_norm:
            self.final_norm = nn.LayerNorm(resolved.hidden_size, resolved.layer_norm_eps, bias=role.has_bias)

    def _stack_weights(self) -> StackWeights:
        shared = NO_STACK_WEIGHTS
        if (table := self._modules.get("relative_bias")) is not None:
            if not isinstance(table, nn.Embedding):
                _refuse_replaced("relative_bias", table)
            shared = StackWeights(table.weight)
        if (norm := self._modules.get("final_norm")) is not None:
            if not isinstance(norm, nn.LayerNorm):
                _refuse_replaced("final_norm", norm)
            shared = StackWeights(shared.relative_bias, norm.weight, norm.bias, norm.eps)
        return shared

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        output_all_encoded_layers: bool = True,
        checkpoint_activations: bool = False,
        *,
        dropout_key: int | torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """Every layer's output for a [B, S, H] batch, or a list of just the last.

        With no flags, padded rows come out as zeros. `dropout_key` fixes the dropout of a training call.
        """
        flags = self._blueprint.flags
        outputs: Outputs = "last"
        if output_all_encoded_layers and not checkpoint_activations:
            outputs = "all packed" if "unpad" in flags else "all"
        convention = self._blueprint.convention
        results = self._call(
            hidden_states, attention_mask, convention, outputs, checkpoint_activations, dropout_key
        )
        if outputs != "all packed":
            return results
        time_major = "pad" in flags and not flags & {"enable_stream", "unpad_fmha", "pad_fmha"}
        return [(result.transpose(0, 1) if time_major else result).flatten(0, -2) for result in results]

    def forward_packed(
        self,
        tokens: torch.Tensor,
        offsets: torch.Tensor,
        output_all_encoded_layers: bool = False,
        checkpoint_activations: bool = False,
        *,
        dropout_key: int | torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """`forward` for [T, H] packed rows and their [B + 1] cumulative lengths, with no wait for the GPU.

        Rows after `offsets[-1]` are spare: they must be finite, and give zeros.
        """
        if offsets is None:
            raise ValueError("packed tokens need their offsets")
        outputs: Outputs = "all" if output_all_encoded_layers else "last"
        return self._call(tokens, offsets, "offsets", outputs, checkpoint_activations, dropout_key)

    def capture(self, hidden_states: torch.Tensor, attention_mask: torch.Tensor | None = None) -> Replay:
        """Record inference on batches of this shape as a CUDA graph, and return what replays it."""
        return Replay(self, hidden_states, attention_mask)

    def _call(
        self,
        hidden: torch.Tensor,
        mask: torch.Tensor | None,
        convention: Convention,
        outputs: Outputs,
        recompute: bool,
        dropout_key: Any,
    ) -> list[torch.Tensor]:
        layers = list(self.layer)
        request = Request(convention, outputs, compute_dtype_for(self.compute_dtype, hidden), bool(recompute))
        key = stack.draw_key(BRIDGE, layers, hidden, dropout_key)
        return _encode(self._blueprint, layers, layers, hidden, mask, request, key, self._stack_weights())


def compute_dtype_for(chosen: torch.dtype | str | None, hidden: torch.Tensor) -> str:
    if chosen is None:
        return BRIDGE.compute_dtype(hidden)
    return checked_dtype(chosen if isinstance(chosen, str) else dtype_name(chosen))
