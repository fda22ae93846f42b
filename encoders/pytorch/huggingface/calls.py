"""The allow-list of a call's arguments, and what a fused model adds to them for its encoder."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from bert_parity.encoders.pytorch.huggingface import stock
from bert_parity.encoders.pytorch.huggingface.rows import Layout, Reads

READS, PACKED = "_fused_reads", "_fused_packed"
"""Keywords that travel in the `**kwargs` of stock's code: from a head to its base, and on to the encoder."""

# Each is either followed by the fused model, or has no effect on a layer's result.
_KNOWN_ARGUMENTS = frozenset(
    {"input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds", "cache_position"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
    | {"return_dict", "output_hidden_states", "output_attentions", "use_cache", "num_items_in_batch"}
    | {"task_type_ids", READS, PACKED}
)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class CannotPack(ValueError):
    """Raised inside a call that was begun on packed rows. The fused model then starts it again."""

    def __init__(self, obstacle: str, hooks_at_fault: bool = False) -> None:
        super().__init__(f"{obstacle}. Call fuse_hugging_face on the whole model again")
        self.obstacle, self.hooks_at_fault = obstacle, hooks_at_fault


class Seen:
    """A tensor, or None, and its values before a hook got it."""

    def __init__(self, tensor: torch.Tensor | None) -> None:
        self._tensor, self._values = tensor, None if tensor is None else tensor.detach().clone()

    def is_still(self, tensor: Any) -> bool:
        values = self._values
        return bool(tensor is self._tensor) and (values is None or values.equal(tensor))


class Packed(NamedTuple):
    layout: Layout
    shape: tuple[int, ...]
    """The batch's, [B, S]."""
    mask: Seen | None
    """The mask that the encoder should get, if a hook could change it on the way."""


class NoAttentions(NamedTuple):
    """`READS` for a head that passes on no `**kwargs`. It travels as a false `output_attentions`."""

    reads: Reads

    def __bool__(self) -> bool:
        return False


def refuse_attention_maps(arguments: dict[str, Any], config: Any) -> None:
    if arguments.get("output_attentions", config.output_attentions):
        raise ValueError(
            "the fused encoder forms no attention maps; turn output_attentions off, "
            "or call unfuse_hugging_face"
        )


def selects_hidden_states(wanted: Any) -> bool:
    return wanted is not None and wanted is not False  # a number or a list selects layers


def argument_obstacle(arguments: dict[str, Any]) -> str | None:
    for name, value in arguments.items():
        if not (name in _KNOWN_ARGUMENTS or value is None or (name == "is_causal" and value is False)):
            return f"the call passes {name}"
    return None


def input_obstacle(hidden: torch.Tensor) -> str | None:
    if obstacle := stock.mode_obstacle() or stock.tensor_obstacle([hidden]):
        return obstacle
    if hidden.dtype not in _DTYPES:
        return f"the hidden states are {hidden.dtype}"
    return None if hidden.is_cuda or hidden.is_cpu else f"the model is on {hidden.device.type}"


def mask_obstacle(attention: str, mask: Any) -> str | None:
    """Why the kernels cannot take the mask that this stock attention function would be given."""
    if attention not in ("eager", "sdpa"):  # their masks, and their missing masks, mean other things
        return f"the call needs the masks of {attention}"
    if mask is None:
        return None
    if stock.tensor_obstacle([mask]) or mask.ndim != 4:
        return "attention_mask is not a plain tensor of two or four dimensions"
    if mask.requires_grad:
        return "attention_mask needs a gradient"
    if mask.dtype in _DTYPES or (mask.dtype == torch.bool and attention == "sdpa"):
        return None
    return f"attention_mask is a four-dimensional {mask.dtype} tensor"


def layer_call_obstacle(
    attention: str, hidden: torch.Tensor, mask: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str | None:
    """For a layer that is called with stock's arguments."""
    if hidden.ndim != 3 or any(value is not None for value in args):
        return "the call is not an encoder's"
    return argument_obstacle(kwargs) or input_obstacle(hidden) or mask_obstacle(attention, mask)
