"""The pre-training model's parameters, under Hugging Face's names. Dense weights are [out, in]."""

from __future__ import annotations

import re
from collections.abc import Callable, MutableMapping
from typing import Any, Literal, NamedTuple

from bert_parity.encoders.compat import mlperf
from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.config import BertConfig

WORDS, WORD_BIAS = "bert.embeddings.word_embeddings.weight", "cls.predictions.bias"
TIED = {"cls.predictions.decoder.weight": WORDS, "cls.predictions.decoder.bias": WORD_BIAS}
"""Second names of two parameters."""

EMBEDDING_TABLES = "word_embeddings", "position_embeddings", "token_type_embeddings"
PROJECTIONS = "attention.self.query", "attention.self.key", "attention.self.value"
AFTER_PROJECTIONS = (
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)


class Module(NamedTuple):
    """A holder of parameters. Its shape is that of its weight, or of its bias if it has nothing else."""

    path: str
    kind: Literal["table", "dense", "norm", "bias"]
    shape: tuple[int, ...]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        weight = {} if self.kind == "bias" else {"weight": self.shape}
        return weight if self.kind == "table" else weight | {"bias": self.shape[:1]}


def blueprint_of(config: Any) -> mlperf.Blueprint:
    blueprint = mlperf.pytorch_blueprint(config)
    fields = config if isinstance(config, dict) else config.to_dict()
    if family := getattr(blueprint.config, "model_type", None):
        raise InputError(f"BertForPreTraining is BERT's, but the config's model_type is {family}.")
    if not fields.get("tie_word_embeddings", True):
        raise InputError("BertForPreTraining ties its decoder to the words. Set tie_word_embeddings.")
    if blueprint.config.pool_act != "tanh" or not blueprint.config.type_vocab_size:
        raise InputError("The next-sentence head needs pool_act tanh, and a type_vocab_size of 1 or more.")
    return blueprint


def modules_of(config: BertConfig) -> list[Module]:
    """In Hugging Face's order, which an optimiser's saved state follows."""
    hidden, wide, words = config.hidden_size, config.intermediate_size, config.vocab_size
    rows = words, config.max_position_embeddings, config.type_vocab_size
    found = [
        Module(f"bert.embeddings.{name}", "table", (count, hidden))
        for name, count in zip(EMBEDDING_TABLES, rows, strict=True)
    ]
    paths = ["bert.embeddings.LayerNorm"]
    for index in range(config.num_hidden_layers):
        paths += [f"bert.encoder.layer.{index}.{name}" for name in (*PROJECTIONS, *AFTER_PROJECTIONS)]
    paths += ["bert.pooler.dense", "cls.predictions", "cls.predictions.transform.dense"]
    for path in (*paths, "cls.predictions.transform.LayerNorm"):
        if path.endswith("LayerNorm"):
            found.append(Module(path, "norm", (hidden,)))
        elif path == "cls.predictions":
            found.append(Module(path, "bias", (words,)))
        else:
            outputs = wide if path.endswith("intermediate.dense") else hidden
            inputs = wide if re.search(r"\d\.output\.dense$", path) else hidden
            found.append(Module(path, "dense", (outputs, inputs)))
    return [*found, Module("cls.seq_relationship", "dense", (2, hidden))]


def adopt_names(state: MutableMapping[str, Any], prefix: str, equal: Callable[[Any, Any], bool]) -> None:
    """Make a saved state whole, in place: files hold one name of a tied pair, or Google's names for norms."""
    state.pop(f"{prefix}bert.embeddings.position_ids", None)
    for name in list(state):
        if name.startswith(prefix) and name.endswith(("LayerNorm.gamma", "LayerNorm.beta")):
            path, _, last = name.rpartition(".")
            state[f"{path}.{'weight' if last == 'gamma' else 'bias'}"] = state.pop(name)
    for pair in TIED.items():
        given = [state[prefix + name] for name in pair if prefix + name in state]
        if len(given) == 2 and not equal(*given):
            raise ValueError(f"{pair[0]} differs from {pair[1]}, but here they are one parameter")
        state.update({prefix + name: given[0] for name in pair if given})
