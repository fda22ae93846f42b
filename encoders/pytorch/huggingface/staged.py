"""One call on packed rows of a model that does not have BERT's encoder.

Stock's `forward` would build S x S masks, biases and rotations for the layers. This takes its place, and
still calls the embeddings, the layers and the pooler as modules.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers.utils.output_capturing import capture_outputs

from bert_parity.encoders.pytorch.huggingface import calls
from bert_parity.encoders.pytorch.huggingface.calls import CannotPack
from bert_parity.encoders.pytorch.huggingface.layers import run_layers
from bert_parity.encoders.pytorch.huggingface.stack_inspection import StockEncoder

_EMBEDDED = ("input_ids", "token_type_ids", "position_ids", "inputs_embeds")


def pool(pooler: nn.Module, activation: nn.Module | None, hidden: torch.Tensor) -> torch.Tensor:
    """ALBERT keeps its pooler's activation beside it."""
    return pooler(hidden) if activation is None else activation(pooler(hidden[:, 0]))


def _embed(model: Any, arguments: dict[str, Any]) -> torch.Tensor:
    family = model.family
    given: dict[str, Any] = {name: arguments.get(name) for name in _EMBEDDED if name in model.argument_names}
    if family.package == "modernbert":
        del given["position_ids"]
    elif family.package == "nomic_bert" and given["position_ids"] is None:
        tokens = given["inputs_embeds"] if given["input_ids"] is None else given["input_ids"]
        given["position_ids"] = torch.arange(tokens.shape[1], device=tokens.device)[None]
    if family.package == "distilbert":  # by position, as hooks know it from stock
        hidden = model.embeddings(given["input_ids"], given["inputs_embeds"], given["position_ids"])
    elif family.package == "albert":
        hidden = model.embeddings(given.pop("input_ids"), **given)
    else:
        hidden = model.embeddings(**given)
    return model.get_submodule(family.projection)(hidden) if family.projection else hidden


def _run(model: Any, report: StockEncoder, **arguments: Any) -> Any:
    packed, hidden = arguments[calls.PACKED], _embed(model, arguments)
    if obstacle := calls.input_obstacle(hidden):
        raise CannotPack(obstacle)
    wanted = arguments.get("output_hidden_states", model.config.output_hidden_states)
    collects = model.family.layer.predates_capture
    states = run_layers(
        model, report, hidden, packed, bool(wanted) if collects else calls.selects_hidden_states(wanted)
    )
    fields: dict[str, Any] = {"last_hidden_state": states[-1]}
    if (pooler := getattr(model, "pooler", None)) is not None:
        fields["pooler_output"] = pool(pooler, getattr(model, "pooler_activation", None), states[-1])
    if collects and wanted:
        fields["hidden_states"] = tuple(states)
    return model.family.output(**fields)


_run_capturing = capture_outputs(_run)


def run_staged(model: Any, report: StockEncoder, arguments: dict[str, Any]) -> Any:
    return (_run if model.family.layer.predates_capture else _run_capturing)(model, report, **arguments)
