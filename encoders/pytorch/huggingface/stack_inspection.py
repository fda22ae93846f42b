"""Reading a base model's layers together with what stands around them: positions, groups, a final norm."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from bert_parity.encoders.layer.final_norm import FinalNorm
from bert_parity.encoders.layer.form import BUCKET_STARTS
from bert_parity.encoders.model.body import Step
from bert_parity.encoders.pytorch.huggingface import stock
from bert_parity.encoders.pytorch.huggingface.families import Family, stack_of
from bert_parity.encoders.pytorch.huggingface.inspection import (
    StockLayer,
    Weights,
    attention_name,
    child,
    inspect_layer,
    is_plain_table,
    stock_parts,
)
from bert_parity.encoders.pytorch.huggingface.parts import BERT_LAYER, LayerParts
from bert_parity.encoders.pytorch.huggingface.snapshot import Reader

# These call the layer inside them with the arguments that they are given.
_WRAPPERS = {
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
}
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_RELATIVE_BIAS = "encoder.relative_attention_bias"


class StockEncoder(NamedTuple):
    """Layers that can all run on packed rows. Each list has an item for each step, shared or not."""

    modules: list[Any]
    paths: list[str]
    layers: list[StockLayer]
    hooks: list[list[Any]]
    """The user's forward hooks on each layer."""
    weights: Weights
    """Those that are in place before their layer is called."""
    relative_bias: Weights
    """The table, or nothing."""
    final_norm: Step | None
    final_norm_weights: Weights


def _unwrapped(reader: Reader, module: Any) -> list[Any]:
    """The wrappers around a layer, from the outermost, and then the layer."""
    chain = [module]
    while type(module).__name__ in _WRAPPERS and type(module).__module__.startswith("torch."):
        reader.visit(module)
        module = module._modules[_WRAPPERS[type(module).__name__]]
        chain.append(module)
    return chain


def _inspect_layers(reader: Reader, steps: list[tuple[str, Any]], parts: LayerParts) -> StockEncoder | str:
    found = StockEncoder([], [], [], [], Weights([], []), Weights([], []), None, Weights([], []))
    for path, listed in steps:
        chain = _unwrapped(reader, listed)
        layer = chain[-1]
        if obstacle := stock.module_obstacle(reader, layer, "Layer"):
            return f"{path} {obstacle}"
        if layer.family.layer.scorer != parts.scorer or layer.family.layer.activation != parts.activation:
            return f"{path} is of another family"
        report = inspect_layer(reader, layer)
        if isinstance(report, str):
            return f"{path}.{report}"
        if any(stock.foreign_hooks(module, _BACKWARD_HOOKS) for module in chain):
            return f"{path} has a backward hook"
        found.modules.append(listed)
        found.paths.append(path)
        found.layers.append(report)
        found.hooks.append([hook for at in chain for hook in stock.foreign_hooks(at, _FORWARD_HOOKS)])
        if layer is listed and not stock.is_sharded(layer):
            found.weights.extend(report.weights)
    return found


def _numbered(path: str, modules: Any) -> list[tuple[str, Any]]:
    return [(f"{path}.{index}", module) for index, module in enumerate(modules)]


def inspect_encoder(reader: Reader, encoder: Any) -> StockEncoder | str:
    """BERT's encoder, of our class, or the obstacle, which starts with a path inside the model."""
    if obstacle := stock.module_obstacle(reader, encoder.layer, "ModuleList"):
        return f"encoder.layer {obstacle}"
    return _inspect_layers(reader, _numbered("encoder.layer", encoder.layer), BERT_LAYER)


def _albert_steps(reader: Reader, path: str, groups: Any, config: Any) -> list[tuple[str, Any]] | str:
    depth, count = reader.value(config, "num_hidden_layers"), reader.value(config, "num_hidden_groups")
    if count > len(groups):
        return f"{path} has fewer groups than the config says"
    steps = []
    for step in range(depth):
        index = int(step / (depth / count))
        roles = {str(index): "AlbertLayerGroup", f"{index}.albert_layers": "ModuleList"}
        if isinstance(found := stock_parts(reader, groups, roles), str):
            return f"{path}.{found}"
        steps += _numbered(f"{path}.{index}.albert_layers", groups[index].albert_layers)
    return steps


@torch.compiler.assume_constant_result
def _values(buffer: torch.Tensor) -> tuple[float, ...]:
    """Empty if they cannot be read now."""
    if type(buffer) is not torch.Tensor or buffer.is_meta or buffer.requires_grad or buffer.ndim != 1:
        return ()
    return () if buffer.is_cuda and torch.cuda.is_current_stream_capturing() else tuple(buffer.tolist())


def _frequencies(reader: Reader, rotary: Any, layer_type: str | None) -> tuple[float, ...]:
    """Empty unless they are fixed. They come from the buffer, which `model.half()` rounds."""
    prefix, kind = f"{layer_type}_" if layer_type else "", reader.value(rotary, "rope_type")
    if layer_type:
        reader.depend_on_entry(kind, layer_type)
        kind = kind.get(layer_type)
    if kind not in ("default", "linear", "llama3") or reader.value(rotary, f"{prefix}attention_scaling") != 1:
        return ()
    buffer = reader.buffer(rotary, f"{prefix}inv_freq")
    return () if buffer is None else _values(buffer)


def _add_rotations(reader: Reader, found: StockEncoder, rotary: Any, config: Any) -> str | None:
    by_type: dict[str | None, tuple[float, ...]] = {}
    for at, layer in enumerate(found.layers):
        layer_type = reader.value(_unwrapped(reader, found.modules[at])[-1], "attention_type")
        if layer_type not in by_type:
            by_type[layer_type] = _frequencies(reader, rotary, layer_type)
        if 2 * len(by_type[layer_type]) != layer.head_size:
            return "rotary_emb does not turn whole heads by fixed frequencies"
        # Flash attention goes by the layer's window, and the other functions by a mask made from the config.
        masked = reader.value(config, "local_attention") // 2 if layer_type == "sliding_attention" else None
        if masked != layer.form.window:
            return f"{found.paths[at]} has another window than the config"
        found.layers[at] = layer._replace(form=layer.form._replace(frequencies=by_type[layer_type]))
    return None


def _inspect_own_stack(reader: Reader, model: Any, family: Family) -> StockEncoder | str:
    """For a family whose model calls the layers through other code than BERT's encoder."""
    parts = stock_parts(reader, model, family.stack_parts | {family.layers: "ModuleList"})
    if isinstance(parts, str):
        return parts
    if obstacle := stock.modeling_obstacle(reader, family):
        return f"forward {obstacle}"
    listed = parts[family.layers]
    steps: list[tuple[str, Any]] | str = _numbered(family.layers, listed)
    if family.package == "albert":
        steps = _albert_steps(reader, family.layers, listed, reader.value(parts["encoder"], "config"))
    elif family.package == "nomic_bert":
        steps = steps[: reader.value(model.config, "num_hidden_layers")]
    found = steps if isinstance(steps, str) else _inspect_layers(reader, steps, family.layer)
    if isinstance(found, str):
        return found
    if not stock.on_one_device(reader, [*list(parts.values())[1:], *found.modules], offloaded=True):
        return f"{family.layers} is spread over several devices"
    if "rotary_emb" in parts and (
        obstacle := _add_rotations(reader, found, parts["rotary_emb"], model.config)
    ):
        return obstacle
    if _RELATIVE_BIAS in parts:
        table = parts[_RELATIVE_BIAS]
        if not is_plain_table(reader, table) or reader.value(table, "padding_idx") is not None:
            return f"{_RELATIVE_BIAS} has options that the kernels lack"
        if reader.value(table, "num_embeddings") != 2 * len(BUCKET_STARTS):
            return f"{_RELATIVE_BIAS} does not have {2 * len(BUCKET_STARTS)} buckets"
        found.relative_bias.add(table, "weight")
        for at, layer in enumerate(found.layers):
            found.layers[at] = layer._replace(form=layer.form._replace(bucket_starts=BUCKET_STARTS))
    if "final_norm" in parts:
        arguments = found.final_norm_weights.add_affine(reader, [parts["final_norm"]])
        found = found._replace(
            final_norm=Step(FinalNorm(reader.value(parts["final_norm"], "eps")), arguments)
        )
    found.weights.extend(found.relative_bias)
    found.weights.extend(found.final_norm_weights)
    return found


class StockModel(NamedTuple):
    """A base model whose layers can be given packed rows."""

    encoder: StockEncoder
    attention: str
    weights: Weights
    """Those of the encoder's that are in place before it is called."""
    hooks: tuple[Any, ...]
    """The code of each hook that would see packed rows, or the mask that stands in for stock's."""
    reads_first_row: bool
    reads_every_row: bool
    """Something between the layers and the model's outputs is not known to leave padded rows alone."""


def inspect_model(reader: Reader, model: Any) -> StockModel | str:
    """A base model, or the obstacle, which starts with a path inside the model."""
    config, stack, pooler = reader.value(model, "config"), stack_of(model), child(reader, model, "pooler")
    for flag in ("is_decoder", "is_causal"):
        if reader.value(config, flag):
            return f"config.{flag} is set"
    # A wrapper on the instance, as for mixed precision, has had its turn by now. The class's code has not.
    if patched := stock.class_obstacle(reader, type(model)):
        return f"forward {patched}"
    hooks, hooked_output, sharded = [], False, False
    if stack is model:
        report = _inspect_own_stack(reader, model, stack.family)
    elif obstacle := stock.module_obstacle(reader, stack, "Encoder"):
        return f"encoder {obstacle}"
    else:
        report, hooks = inspect_encoder(reader, stack), stock.foreign_hooks(stack, ("_forward_pre_hooks",))
        hooked_output = bool(stock.foreign_hooks(stack, ("_forward_hooks", *_BACKWARD_HOOKS)))
        sharded = stock.is_sharded(stack)
    if isinstance(report, str):
        return report
    hooks += [hook for on_layer in report.hooks for hook in on_layer]
    # ALBERT's is a dense module, which its model gives the first row alone.
    changed_pooler = (
        pooler is not None
        and stack.family.package != "albert"
        and bool(stock.module_obstacle(reader, pooler, "Pooler") or stock.foreign_hooks(pooler))
    )
    return StockModel(
        report,
        attention_name(reader, config),
        Weights([], []) if sharded else report.weights,
        tuple(getattr(hook, "__code__", type(hook)) for hook in hooks),
        reads_first_row=pooler is not None,
        reads_every_row=changed_pooler or hooked_output,
    )
