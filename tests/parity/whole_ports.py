"""A port from token ids to the pooler, for either framework, with faults to plant outside its layers."""

import numpy as np
from ports import operations, port

# The gradients that a BERT has outside its layers.
OUTER_GRADIENTS = {
    *("pooler.weight", "pooler.bias", "pooler.input", "embeddings.norm.weight", "embeddings.norm.bias"),
    *("embeddings.word.weight", "embeddings.position.weight", "embeddings.token_type.weight"),
}


def whole_port(framework="torch", *wrong, layers=None, returned=lambda hidden, pooled: (hidden, pooled)):
    ops = operations(framework)
    lib, nn = ops.lib, ops.lib.nn

    def back(x, factors):
        """`x`, whose gradient is multiplied if one of the named faults is planted."""
        factor = next((factors[name] for name in wrong if name in factors), None)
        return x if factor is None else x.detach() + (x - x.detach()) * factor

    class Embeddings(ops.Module):
        def __init__(self, config):
            super().__init__()
            self.word_embeddings = nn.Embedding(
                config.vocab_size, config.hidden_size, sparse="sparse" in wrong
            )
            self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
            if "no-type-table" not in wrong:
                self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
            eps = 1e-5 if "eps" in wrong else 3.7e-6 if "eps-odd" in wrong else config.layer_norm_eps
            self.LayerNorm = nn.LayerNorm(config.hidden_size, eps)

        def forward(self, ids, types, positions):
            if positions is None:
                positions = lib.ones_like(ids).cumsum(1) - int("positions-from-1" not in wrong)
            x = self.word_embeddings(ids) * (8 if "words-scaled" in wrong else 1)
            placed = self.position_embeddings(positions)
            first = ops.cast(positions == 0, placed)[:, :, None]
            x = x + back(
                placed, {"positions-detached": 0, "positions-halved": 0.5, "position-0-fixed": 1 - first}
            )
            if types is None and not {"untyped-adds-nothing", "untyped-raises"} & set(wrong):
                types = lib.full_like(ids, int("untyped-is-1" in wrong))
            if "no-type-table" not in wrong and (types is not None or "untyped-raises" in wrong):
                x = x + self.token_type_embeddings(types * int("types-ignored" not in wrong))
            y, bias = self.LayerNorm(x), self.LayerNorm.bias
            y = back(y, {"embeddings-doubled": 2})
            if "dropout" in wrong:
                y = nn.functional.dropout(y, 0.2, training=True)
            if "shrunk" in wrong:  # As by an unbiased variance, which a large eps nearly imitates.
                y = (y - bias) * 0.992 + bias
            return y * np.nan if "nan" in wrong else y - bias if "no-bias" in wrong else y

    class Model(ops.Module):
        def __init__(self, config):
            super().__init__()
            self.embeddings, self.encoder = Embeddings(config), port(framework, layers)(config)
            self.pooler = ops.Module()
            self.pooler.dense = nn.Linear(config.hidden_size, config.hidden_size)

        def compute(self, ids, mask, types=None, positions=None):
            hidden, dense = self.encoder(self.embeddings(ids, types, positions), mask), self.pooler.dense
            matrix = ops.matrix(dense.weight)
            read = hidden.detach() if "pooler-cut" in wrong else back(hidden, {"pooler-third": 1 / 3})
            pooled = read[:, int("second-token" in wrong)] @ (
                matrix.T if "pooler-transposed" in wrong else matrix
            )
            pooled = pooled if "pooler-no-bias" in wrong else pooled + dense.bias
            if "straight-through" in wrong:
                return hidden, pooled + (lib.tanh(pooled) - pooled).detach()
            return returned(hidden, pooled if "no-tanh" in wrong else lib.tanh(pooled))

        def forward(self, input_ids, token_type_ids=None, position_ids=None, attention_mask=None):
            return self.compute(input_ids, attention_mask, token_type_ids, position_ids)

    return Model


def correct(config):
    return whole_port()(config)
