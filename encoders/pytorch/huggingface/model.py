"""One call of a fused base model: as a whole, else layer by layer on packed rows, and else as stock's."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import torch

from bert_parity.encoders.pytorch.bridge import BRIDGE
from bert_parity.encoders.pytorch.huggingface import calls, heads, notices, rows, stock
from bert_parity.encoders.pytorch.huggingface.calls import CannotPack, Packed, Seen
from bert_parity.encoders.pytorch.huggingface.families import stack_of
from bert_parity.encoders.pytorch.huggingface.rows import Layout, Reads
from bert_parity.encoders.pytorch.huggingface.snapshot import Reader, inspected, memory_of
from bert_parity.encoders.pytorch.huggingface.stack_inspection import StockModel, inspect_model
from bert_parity.encoders.pytorch.huggingface.staged import run_staged
from bert_parity.encoders.pytorch.huggingface.whole import run_whole
from bert_parity.encoders.pytorch.huggingface.whole_inspection import WholeModel, inspect_whole


@torch.compiler.assume_constant_result
def _masks_follow_positions(cls: Any) -> bool:
    """Whether this release of `transformers` keeps flattened samples apart without flash attention."""
    return hasattr(cls, "_create_attention_masks") and _takes_position_ids(cls._create_attention_masks)


@functools.cache
def _takes_position_ids(function: Any) -> bool:
    return "position_ids" in inspect.signature(function).parameters


def _batch_shape(arguments: dict[str, Any]) -> tuple[int, ...] | None:
    """None for a call that stock is left to refuse."""
    ids, embedded = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if isinstance(ids, torch.Tensor) and ids.ndim == 2 and embedded is None:
        return ids.shape
    if isinstance(embedded, torch.Tensor) and embedded.ndim == 3 and ids is None:
        return embedded.shape[:2]
    return None


def _tokens(arguments: dict[str, Any]) -> torch.Tensor | None:
    """bool [B, S], if the call's mask says which rows are padding."""
    mask = arguments.get("attention_mask")
    return mask.bool() if isinstance(mask, torch.Tensor) and mask.shape == _batch_shape(arguments) else None


def _unpadded_layout(model: Any, attention: str, arguments: dict[str, Any], shape: Any) -> Layout | None:
    """A batch with no mask holds several samples in a row wherever stock would see them."""
    positions: Any = arguments.get("position_ids")
    boundaries = arguments.get("cu_seq_lens_q")
    flash = attention.startswith("flash")
    if flash and not stack_of(model).family.flash_reads_positions:
        positions, arguments = None, arguments | {"position_ids": None}
    if not flash and (positions is None or not _masks_follow_positions(type(model))):
        if boundaries is not None and boundaries.shape[0] > shape[0] + 1:
            notices.tell(stack_of(model), notices.BOUNDARIES_IGNORED)
        return Layout()
    if positions is not None and not BRIDGE.can_wait(positions):  # the number of samples is not known
        return None
    return Layout(
        offsets=rows.flash_offsets(arguments, shape) if flash else rows.offsets_at_gaps(positions, shape)
    )


def _obstacle(model: Any, report: StockModel, arguments: dict[str, Any]) -> str | None:
    obstacle = calls.argument_obstacle(arguments) or stock.mode_obstacle()
    if obstacle := obstacle or stock.tensor_obstacle(report.weights.fetch()):
        return obstacle
    if report.hooks:
        if torch.compiler.is_compiling() or not BRIDGE.can_wait(next(model.parameters())):
            return "the encoder has hooks, which cannot be watched inside a graph"
        return memory_of(model).altering_hooks.get(report.hooks)
    return None


def _position_obstacle(
    report: StockModel, arguments: dict[str, Any], layout: Layout, shape: tuple[int, ...]
) -> str | None:
    forms, positions = [layer.form for layer in report.encoder.layers], arguments.get("position_ids")
    if (
        positions is not None
        and any([form.frequencies for form in forms])
        and not rows.follows_columns(positions, layout, shape)
    ):
        return "position_ids is not known to count columns"
    # Eager attention gives a padded query with no token in its window the mean of all rows.
    if (
        layout.key_bias is not None
        and report.attention == "eager"
        and any([form.window is not None for form in forms])
    ):
        return "padded rows are read, under eager attention with a window"
    return None


class _Base(NamedTuple):
    """All that a call needs to know of a base model."""

    report: StockModel | str
    whole: WholeModel | None
    """None also if the config asks for more outputs than the last."""
    compute_padding: bool | None
    """None if the model was built anew from our class, and so never fused."""
    return_dict: bool | None


def _inspect_base(reader: Reader, model: Any) -> _Base:
    config, encoder, whole = reader.value(model, "config"), stack_of(model), None
    compute_padding = reader.value(encoder, "compute_padding")
    report = inspect_model(reader, model)
    shows_more = reader.value(config, "_output_attentions") or calls.selects_hidden_states(
        reader.value(config, "output_hidden_states")
    )
    if not (isinstance(report, str) or shows_more or torch.compiler.is_compiling()):
        whole = inspect_whole(reader, model, report)
    return _Base(report, whole, compute_padding, reader.value(config, "return_dict"))


def packed_arguments(model: Any, arguments: dict[str, Any], reads: Reads) -> dict[str, Any] | None:
    """The arguments on which stock's `forward` builds no S x S mask, and the encoder packs its rows."""
    report, shape, stack = inspected(model, _inspect_base).report, _batch_shape(arguments), stack_of(model)
    obstacle = report if isinstance(report, str) else _obstacle(model, report, arguments)
    if obstacle or isinstance(report, str):
        notices.tell(stack_of(model), notices.on_stock_modules(str(obstacle)))
        return None
    mask, keep = arguments.get("attention_mask"), _tokens(arguments)
    if shape is None:
        return None
    if mask is None:
        layout = _unpadded_layout(model, report.attention, arguments, shape)
        if layout is not None and layout.offsets is not None:
            mask = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=layout.offsets.device)
    elif keep is None or (report.attention.startswith("flash") and _may_be_flattened(arguments, shape)):
        alone = "the call's mask is not [batch, length]" if stack.family.layer.takes_positions else None
        if obstacle := alone or calls.mask_obstacle(report.attention, mask):
            notices.tell(stack_of(model), notices.on_stock_modules(obstacle))
        return None
    else:
        reads = Reads(
            reads.first or report.reads_first_row, reads.every or report.reads_every_row, reads.labels
        )
        layout, mask = rows.padded_layout(keep, reads, report.attention), keep[:, None, None, :]
    if layout is None:
        return None
    if obstacle := _position_obstacle(report, arguments, layout, shape):
        notices.tell(stack, notices.on_stock_modules(obstacle))
        return None
    if report.hooks and mask is not None:
        mask = mask.clone()  # a hook may write to it
    packed = Packed(
        layout,
        shape,
        Seen(mask) if stack is not model and stack._forward_pre_hooks and report.hooks else None,
    )
    return arguments | {"attention_mask": mask, calls.PACKED: packed}


def _may_be_flattened(arguments: dict[str, Any], shape: tuple[int, ...]) -> bool:
    """Flash attention drops a mask that hides nothing, and then looks for the boundaries of samples."""
    return arguments.get("cu_seq_lens_q") is not None or (
        shape[0] == 1 and arguments.get("position_ids") is not None
    )


def _clear_padding(model: Any, output: Any, arguments: dict[str, Any], reads: Reads) -> None:
    """Zero the padded rows that were computed for the pooler or a changed module, and that no head reads."""
    keep, hidden = _tokens(arguments), output.last_hidden_state
    if keep is not None and hidden.shape[:2] == keep.shape and (kept := reads.with_tokens(keep)) is not None:
        output.last_hidden_state = hidden.masked_fill(~kept.to(hidden.device)[..., None], 0)


def _is_plain(attention: str, whole: WholeModel, arguments: dict[str, Any]) -> bool:
    """Whether the call asks for the last outputs of a batch that has one sample in each row."""
    if calls.argument_obstacle(arguments) or arguments.get("output_attentions"):
        return False
    if calls.selects_hidden_states(arguments.get("output_hidden_states")):
        return False
    if arguments.get("task_type_ids") is not None or (
        arguments.get("position_ids") is not None and whole.rotates
    ):
        return False
    if arguments.get("position_ids") is None and arguments.get("cu_seq_lens_q") is None:
        return True
    return arguments.get("attention_mask") is not None and not attention.startswith("flash")


def _run_modules(model: Any, arguments: dict[str, Any], reads: Reads) -> Any:
    forward, arguments = model.stock_class.forward, arguments | {"return_dict": True}
    stack, report = stack_of(model), inspected(model, _inspect_base).report
    if (packed := packed_arguments(model, arguments, reads)) and not isinstance(report, str):
        try:
            output = run_staged(model, report.encoder, packed) if stack is model else forward(model, **packed)
        except CannotPack as signal:
            notices.tell(stack_of(model), notices.on_stock_modules(signal.obstacle))
            if signal.hooks_at_fault:
                memory_of(model).altering_hooks[report.hooks] = signal.obstacle
        else:
            if packed[calls.PACKED].layout.key_bias is not None:
                _clear_padding(model, output, arguments, reads)
            return output
    output = forward(model, **arguments)
    _clear_padding(model, output, arguments, reads)
    return output


def _settle_flags(arguments: dict[str, Any]) -> None:
    """For a model that predates `capture_outputs`. It takes None to mean what the config says."""
    if isinstance(flag := arguments.get("output_attentions"), calls.NoAttentions):
        arguments.update({"output_attentions": None, calls.READS: flag.reads})
    for name in ("output_attentions", "output_hidden_states", "return_dict"):
        if arguments.get(name) is None:
            arguments.pop(name, None)


def run_model(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    report, whole, compute_padding, return_dict = inspected(model, _inspect_base)
    arguments = dict(**dict(zip(model.argument_names[: len(args)], args, strict=True)), **kwargs)
    own_stack = hasattr(type(model), "family")
    if predates_capture := own_stack and model.family.layer.predates_capture:
        _settle_flags(arguments)
    reads = arguments.pop(calls.READS, None)
    if compute_padding is None:
        return model.stock_class.forward(model, **arguments)
    if compute_padding:
        reads = Reads(every=True)
    elif reads is None:
        reads = heads.reads_of_caller(model)
    output: Any = None
    if whole and not isinstance(report, str) and _is_plain(report.attention, whole, arguments):
        output = run_whole(whole, memory_of(model), arguments, reads)
    if output is None:
        if own_stack:
            calls.refuse_attention_maps(arguments, model.config)
        output = _run_modules(model, arguments, reads)
    if output.last_hidden_state.is_cpu:
        notices.tell(stack_of(model), notices.ON_A_CPU)
    if arguments.get("return_dict", return_dict) is not False:
        return output
    fields = output.to_tuple()
    return (fields[0], None, *fields[1:]) if predates_capture and output.pooler_output is None else fields
