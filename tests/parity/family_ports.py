"""Ports of ModernBERT's, NomicBERT's and MPNet's encoders, for either framework, with faults to plant."""

import numpy as np
from ports import operations

CONTEXT = "attention.context"

# Fault: (a family that can have it, the layer to plant it in, its cause, the first tensor that it changes,
# words of its description). ModernBERT's layers 1 and 2 are local, and 0 and 3 global.
FAULTS = {
    "neighbours": ("modernbert", 1, "rotary-pairing", CONTEXT, "pairs neighbouring features"),
    "backwards": ("nomic_bert", 2, "rotary-pairing", CONTEXT, "the wrong way"),
    "other-theta": ("modernbert", 2, "rotary-theta", CONTEXT, "160000 (that of the other kind of layer)"),
    "odd-theta": ("nomic_bert", 0, "rotary-theta", CONTEXT, "theta is 3700, expected 1000"),
    "keys-ahead": ("modernbert", 3, "rotary-positions", CONTEXT, "1 ahead of"),
    "not-rotated": ("nomic_bert", 1, "rotary-positions", CONTEXT, "not rotated"),
    "no-window": ("modernbert", 1, "window-missing", CONTEXT, "is missing"),
    "narrow-window": ("modernbert", 2, "window-size", CONTEXT, "off by one: each token sees 3 on each"),
    "lopsided-window": ("modernbert", 1, "window-size", CONTEXT, "4 before it and 5 after"),
    "local": ("modernbert", 3, "window-layers", CONTEXT, "should be global"),
    "global": ("modernbert", 2, "window-layers", CONTEXT, "should have the sliding window"),
    "gate-second": ("modernbert", 0, "gate-swapped", "ffn.activation", "halves are swapped"),
    "up-activated": ("nomic_bert", 1, "gate-swapped", "ffn.activation", "halves are swapped"),
    "first-norm": ("modernbert", 0, "norm-extra", "attention.input", "extra first norm"),
    "no-attention-norm": ("modernbert", 1, "norm-missing", "attention.input", "before the attention"),
    "no-final-norm": ("modernbert", 3, "norm-missing", "encoder.output", "final norm is missing"),
    "final-norm": ("nomic_bert", 2, "norm-extra", "encoder.output", "extra final norm"),
    "query-less-key": ("mpnet", 1, "relative-buckets", CONTEXT, "directions exchanged"),
    "short-buckets": ("mpnet", 2, "relative-buckets", CONTEXT, "distance of 64, expected 128"),
    "scaled-bias": ("mpnet", 0, "relative-bias", CONTEXT, "before the scores are scaled"),
}
UNLISTED = {"dilated-window": ("modernbert", 1), "rolled-buckets": ("mpnet", 1)}


def family_port(framework="torch", faults=None, shows_layers=True):
    """A target. `faults` maps a layer's index to a fault's name."""
    ops, faults = operations(framework), faults or {}
    lib, nn, functional = ops.lib, ops.lib.nn, ops.lib.nn.functional

    def holder(module=None, **children):
        module = ops.Module() if module is None else module
        for name, child in children.items():
            setattr(module, name, child)
        return module

    def unbiased(kind, *arguments):
        return kind(*arguments, **{"bias" if framework == "torch" else "bias_attr": False})

    def rotate(x, theta, wrong, start=0):
        length, size = x.shape[2:]
        theta = 3700.0 if wrong == "odd-theta" else theta
        angles = np.outer(np.arange(length) + start, theta ** -(np.arange(0, size, 2) / size))
        angles *= {"backwards": -1, "not-rotated": 0}.get(wrong, 1)
        cos, sin = ops.array(np.cos(angles), x), ops.array(np.sin(angles), x)
        if wrong == "neighbours":
            a, b = x[..., ::2], x[..., 1::2]
            return lib.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)
        a, b = lib.chunk(x, 2, -1)
        return lib.concat([a * cos - b * sin, b * cos + a * sin], -1)

    def offsets(x):
        """Each key's column less each query's."""
        return np.arange(x.shape[1]) - np.arange(x.shape[1])[:, None]

    class Layer(ops.Module):
        def __init__(self, config, index):
            super().__init__()
            self.heads, self.wrong = config.num_attention_heads, faults.get(index)
            self.build(config, index, config.hidden_size, config.intermediate_size, config.layer_norm_eps)

        def attend(self, inputs, mask, theta=None, seen=True, bias=0):
            shape = inputs[0].shape
            q, k, v = (ops.permute(x.reshape([*shape[:2], self.heads, -1]), 0, 2, 1, 3) for x in inputs)
            if theta:
                q, k = rotate(q, theta, self.wrong), rotate(k, theta, self.wrong, self.wrong == "keys-ahead")
            scale = q.shape[-1] ** -0.5
            scores = q @ ops.permute(k, 0, 1, 3, 2) * scale + bias * (
                scale if self.wrong == "scaled-bias" else 1
            )
            hidden = ops.array((1 - ops.numpy(mask)[:, None, None, :] * seen) * -1e4, scores)
            return ops.permute(functional.softmax(scores + hidden, -1) @ v, 0, 2, 1, 3).reshape(shape)

        def forward(self, x, mask, table):
            return self.compute(x, mask, table)

    class ModernBert(Layer):
        def build(self, config, index, size, inner, eps):
            has_norm = index or self.wrong == "first-norm"
            self.attn_norm = unbiased(nn.LayerNorm, size, eps) if has_norm else nn.Identity()
            self.attn = holder(Wqkv=unbiased(nn.Linear, size, 3 * size), Wo=unbiased(nn.Linear, size, size))
            self.mlp_norm = unbiased(nn.LayerNorm, size, eps)
            self.mlp = holder(Wi=unbiased(nn.Linear, size, 2 * inner), Wo=unbiased(nn.Linear, inner, size))
            self.is_local = (index % 3 > 0) != (self.wrong in ("local", "global"))
            has_local_theta = self.is_local != (self.wrong == "other-theta")
            self.theta, self.window = 1e4 if has_local_theta else 1.6e5, config.local_attention // 2

        def compute(self, x, mask, _):
            apart, window = offsets(x), self.window
            seen = {
                "no-window": True,
                "narrow-window": abs(apart) < window,
                "lopsided-window": (-window <= apart) & (apart <= window + 1),
                "dilated-window": (abs(apart) <= 2 * window) & (apart % 2 == 0),
            }.get(self.wrong, abs(apart) <= window)
            normed = x if self.wrong == "no-attention-norm" else self.attn_norm(x)
            inputs = lib.chunk(self.attn.Wqkv(normed), 3, -1)
            x = x + self.attn.Wo(self.attend(inputs, mask, self.theta, seen if self.is_local else True))
            halves = lib.chunk(self.mlp.Wi(self.mlp_norm(x)), 2, -1)
            gate, up = halves[::-1] if self.wrong == "gate-second" else halves
            return x + self.mlp.Wo(functional.gelu(gate) * up)

    class NomicBert(Layer):
        """Under its authors' names, which its files have."""

        def build(self, config, index, size, inner, eps):
            self.attn = holder(
                Wqkv=unbiased(nn.Linear, size, 3 * size), out_proj=unbiased(nn.Linear, size, size)
            )
            inputs = {name: unbiased(nn.Linear, size, inner) for name in ("fc11", "fc12")}
            self.mlp = holder(**inputs, fc2=unbiased(nn.Linear, inner, size))
            self.norm1, self.norm2 = nn.LayerNorm(size, eps), nn.LayerNorm(size, eps)

        def compute(self, x, mask, _):
            x = self.norm1(
                x + self.attn.out_proj(self.attend(lib.chunk(self.attn.Wqkv(x), 3, -1), mask, 1e3))
            )
            halves = self.mlp.fc12(x), self.mlp.fc11(x)
            gate, up = halves[::-1] if self.wrong == "up-activated" else halves
            return self.norm2(x + self.mlp.fc2(functional.silu(gate) * up))

    class MPNet(Layer):
        def build(self, config, index, size, inner, eps):
            projections = holder(**{name: nn.Linear(size, size) for name in "qkvo"})
            self.attention = holder(attn=projections, LayerNorm=nn.LayerNorm(size, eps))
            self.intermediate = holder(dense=nn.Linear(size, inner))
            self.output = holder(dense=nn.Linear(inner, size), LayerNorm=nn.LayerNorm(size, eps))

        def compute(self, x, mask, table):
            apart, own = offsets(x) * (-1 if self.wrong == "query-less-key" else 1), self.attention.attn
            reach = 64 if self.wrong == "short-buckets" else 128
            far = 8 + (8 * np.log2(abs(apart).clip(8) / 8) / np.log2(reach / 8)).astype(int).clip(max=7)
            buckets = np.where(abs(apart) < 8, abs(apart), far) + 16 * (apart > 0)
            buckets = (buckets + 3 * (self.wrong == "rolled-buckets")) % 32
            bias = ops.permute(ops.array(np.eye(32)[buckets], x) @ table.weight, 2, 0, 1)
            bias = bias.detach() + (bias - bias.detach()) * (0.25 if self.wrong == "bias-gradient" else 1)
            x = self.attention.LayerNorm(
                x + own.o(self.attend([own.q(x), own.k(x), own.v(x)], mask, bias=bias))
            )
            return self.output.LayerNorm(x + self.output.dense(functional.gelu(self.intermediate.dense(x))))

    class Encoder(ops.Module):
        def __init__(self, config):
            super().__init__()
            family, planted = config.model_type, faults.values()
            kind = {"modernbert": ModernBert, "nomic_bert": NomicBert, "mpnet": MPNet}[family]
            self.layers = ops.List([kind(config, index) for index in range(config.num_hidden_layers)])
            has_norm = (family == "modernbert") != ("final-norm" in planted or "no-final-norm" in planted)
            sizes = config.hidden_size, config.layer_norm_eps
            self.final_norm = unbiased(nn.LayerNorm, *sizes) if has_norm else nn.Identity()
            self.relative_attention_bias = (
                nn.Embedding(32, config.num_attention_heads) if kind is MPNet else None
            )

        def forward(self, x, mask):
            for layer in self.layers:
                x = (layer if shows_layers else layer.compute)(x, mask, self.relative_attention_bias)
            return self.final_norm(x)

    return Encoder
