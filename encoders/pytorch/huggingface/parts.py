"""Where each family's layers and embeddings keep their modules.

A role is the name of a known class, as in `stock.ROLES`. Classes that are copies of BERT's share its roles,
which leave out the family's prefix.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class BlockParts:
    """The paths of one residual block's modules."""

    inputs: tuple[str, ...]
    """Dense modules side by side: query, key and value; gate and up; or one that holds them all."""
    projection: str
    norm: str
    dropout: str | None
    """After the projection."""


@dataclass(frozen=True)
class LayerParts:
    containers: dict[str, str]
    """The role of each module that holds others. A parent comes before its children."""
    attention: BlockParts
    feed_forward: BlockParts
    activation: str
    scorer: str
    """The module that computes attention's scores."""
    score_dropout: str
    """Its dropout module, or its attribute that holds the rate."""
    head_size: str = "attention_head_size"
    """An attribute of the scorer."""
    reach: str | None = None
    """Another: its window plus one, or None."""
    norm_order: str = "post"
    gated: bool = False
    inner_dropout: str | None = None
    """Before the feed-forward block's projection, where the kernels have none."""
    may_be_identity: tuple[str, ...] = ()
    takes_positions: bool = False
    """Stock's model hands the layer a bias or rotations, so the kernels cannot run it alone."""
    predates_capture: bool = False
    """It has its own attention code and returns a tuple. Its model collects hidden states by itself, and its
    heads pass on no `**kwargs`."""

    @property
    def products(self) -> dict[str, tuple[str, ...]]:
        """The dense modules that make up each of the fused layer's products."""
        first, second = self.attention, self.feed_forward
        return {
            "qkv": first.inputs,
            "attention_output": (first.projection,),
            "ffn_in": second.inputs,
            "ffn_out": (second.projection,),
        }

    @property
    def roles(self) -> dict[str, str]:
        """Of every module but the activation and the dense ones."""
        roles = dict(self.containers)
        for block in (self.attention, self.feed_forward):
            roles[block.norm] = "LayerNorm"
            if block.dropout:
                roles[block.dropout] = "Dropout"
        if self.inner_dropout:
            roles[self.inner_dropout] = "Dropout"
        if "." in self.score_dropout:
            roles[self.score_dropout] = "Dropout"
        return roles


def _within(parent: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for name in names)


BERT_LAYER = LayerParts(
    {"attention": "Attention", "attention.self": "SelfAttention", "attention.output": "SelfOutput"}
    | {"intermediate": "Intermediate", "output": "Output"},
    BlockParts(
        _within("attention.self", "query", "key", "value"),
        *_within("attention.output", "dense", "LayerNorm", "dropout"),
    ),
    BlockParts(("intermediate.dense",), *_within("output", "dense", "LayerNorm", "dropout")),
    activation="intermediate.intermediate_act_fn",
    scorer="attention.self",
    score_dropout="attention.self.dropout",
)
DISTILBERT_LAYER = LayerParts(
    {"attention": "DistilBertSelfAttention", "ffn": "FFN"},
    BlockParts(_within("attention", "q_lin", "k_lin", "v_lin"), "attention.out_lin", "sa_layer_norm", None),
    BlockParts(("ffn.lin1",), "ffn.lin2", "output_layer_norm", "ffn.dropout"),
    activation="ffn.activation",
    scorer="attention",
    score_dropout="attention.dropout",
)
ALBERT_LAYER = LayerParts(
    {"attention": "AlbertAttention"},
    BlockParts(
        _within("attention", "query", "key", "value"),
        *_within("attention", "dense", "LayerNorm", "output_dropout"),
    ),
    BlockParts(("ffn",), "ffn_output", "full_layer_layer_norm", None),
    activation="activation",
    scorer="attention",
    score_dropout="attention.attention_dropout",
)
MPNET_LAYER = replace(
    BERT_LAYER,
    containers={"attention": "MPNetAttention", "attention.attn": "MPNetSelfAttention"}
    | {"intermediate": "Intermediate", "output": "Output"},
    attention=BlockParts(
        _within("attention.attn", "q", "k", "v"), *_within("attention", "attn.o", "LayerNorm", "dropout")
    ),
    scorer="attention.attn",
    score_dropout="attention.attn.dropout",
    takes_positions=True,
    predates_capture=True,
)
MODERNBERT_LAYER = LayerParts(
    {"attn": "ModernBertAttention", "mlp": "ModernBertMLP"},
    BlockParts(("attn.Wqkv",), "attn.Wo", "attn_norm", "attn.out_drop"),
    BlockParts(("mlp.Wi",), "mlp.Wo", "mlp_norm", None),
    activation="mlp.act",
    scorer="attn",
    score_dropout="attention_dropout",
    head_size="head_dim",
    reach="sliding_window",
    norm_order="pre",
    gated=True,
    inner_dropout="mlp.drop",
    may_be_identity=("attn_norm", "attn.out_drop"),
    takes_positions=True,
)
NOMIC_LAYER = LayerParts(
    {"self_attn": "NomicBertAttention", "mlp": "NomicBertMLP"},
    BlockParts(
        _within("self_attn", "q_proj", "k_proj", "v_proj"),
        *("self_attn.o_proj", "post_attention_layernorm", "post_attention_dropout"),
    ),
    BlockParts(
        _within("mlp", "gate_proj", "up_proj"), "mlp.down_proj", "post_mlp_layernorm", "post_mlp_dropout"
    ),
    activation="mlp.act_fn",
    scorer="self_attn",
    score_dropout="attention_dropout",
    head_size="head_dim",
    gated=True,
    takes_positions=True,
)


@dataclass(frozen=True)
class EmbeddingParts:
    words: str = "word_embeddings"
    types: str | None = "token_type_embeddings"
    positions: str | None = "position_embeddings"
    tasks: str | None = None
    """Read only if the module's `use_task_id` is set."""
    norm: str = "LayerNorm"
    dropout: str = "dropout"
    default_ids: tuple[str, ...] = ("position_ids", "token_type_ids")
    """The buffers that stand in for arguments which a call leaves out."""
    counts_positions: bool = False
    """By default, positions count the tokens that are not padding, from after the padding id."""
