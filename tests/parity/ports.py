"""An ordinary port of BERT's encoder, for either framework, in several styles, with faults to plant in it."""

import importlib
import math
import zlib  # noqa: F401  Paddle 2.6.2 breaks it unless it is loaded first.
from types import SimpleNamespace

import numpy as np

# How much of the model is a module that gets called.
STYLES = ("modules", "handwritten", "time-major", "functional", "flat", "functions-only", "opaque")

# Fault: (its cause, the first tensor that it changes).
LISTED = {
    "eps-both": ("layernorm-eps", "attention.norm"),
    "eps-odd": ("layernorm-eps", "output"),
    "tanh": ("gelu-variant", "ffn.activation"),
    "relu": ("activation", "ffn.activation"),
    "no-activation": ("activation", "ffn.activation"),
    "pre-norm": ("norm-order", "attention.query"),
    "tf32": ("reduced-precision", None),
    "half-ffn": ("reduced-precision", "ffn.preactivation"),
    "transposed-key": ("weight-transposed", "attention.key"),
    "transposed-output": ("weight-transposed", "attention.residual"),
    "interleaved": ("qkv-layout", "attention.query"),
    "swapped-kv": ("qkv-layout", "attention.key"),
    "no-scale": ("attention-scale", "attention.context"),
    "odd-scale": ("attention-scale", "attention.context"),
    "mask-inverted": ("mask-inverted", "attention.context"),
    "mask-inverted-inf": ("mask-inverted", "attention.context"),
    "mask-added": ("mask-added", "attention.context"),
    "mask-ignored": ("mask-ignored", "attention.context"),
    "no-residual": ("residual-missing", "ffn.residual"),
    "no-bias": ("bias-missing", "ffn.preactivation"),
    "gain-as-bias": ("bias-missing", "attention.norm"),
    "stale": ("weights-not-loaded", "ffn.residual"),
    "dropout": ("dropout-active", "attention.residual"),
    "dropout-attention": ("dropout-active", "attention.context"),
    "dropout-by-hand": ("dropout-active", "ffn.residual"),
    "gradient-branch": ("gradient-scale", None),
    "gradient-output": ("gradient-scale", None),
    "gradient-input": ("gradient-scale", None),
    "gradient-weight": ("gradient-scale", "ffn_in.weight"),
    "nan": ("non-finite", "attention.context"),
    "causal": ("mask-causal", "attention.context"),
    "softmax-over-queries": ("swapped-axes", "attention.context"),
}
UNLISTED = (
    "window",
    "unbiased-variance",
    "eps-outside-root",
    "rms-norm",
    "no-gain",
    "quick-gelu",
    "weak-residual",
    "bias-twice",
    "rolled-heads",
    "one-token",
    "faint-noise",
    "detached",
)


def operations(name):
    lib = importlib.import_module(name)
    functional = lib.nn.functional
    if name == "torch":
        return SimpleNamespace(
            lib=lib,
            Module=lib.nn.Module,
            List=lib.nn.ModuleList,
            permute=lambda x, *axes: x.permute(*axes),
            matrix=lambda weight: weight.T,  # As [in, out].
            cast=lambda x, like: x.to(like.dtype),
            array=lambda array, like: lib.tensor(array, dtype=like.dtype, device=like.device),
            numpy=lambda x: x.detach().cpu().float().numpy(),
            tanh_gelu=lambda x: functional.gelu(x, approximate="tanh"),
        )
    return SimpleNamespace(
        lib=lib,
        Module=lib.nn.Layer,
        List=lib.nn.LayerList,
        permute=lambda x, *axes: x.transpose(list(axes)),
        matrix=lambda weight: weight,
        cast=lambda x, like: x.astype(like.dtype),
        array=lambda array, like: lib.to_tensor(array).astype(like.dtype),
        numpy=lambda x: x.numpy(),
        tanh_gelu=lambda x: functional.gelu(x, approximate=True),
    )


def port(framework="torch", faults=None, style="modules"):
    """A target. `faults` maps a layer's index to a fault's name, or to several."""
    ops = operations(framework)
    lib, nn, functional = ops.lib, ops.lib.nn, ops.lib.nn.functional
    calls_modules = style not in ("functional", "functions-only", "opaque")

    def holder(**children):
        module = ops.Module()
        for name, child in children.items():
            setattr(module, name, child)
        return module

    def to_half(x):
        return x + (ops.array(ops.numpy(x).astype(np.float16).astype(np.float32), x) - x).detach()

    def scaled_gradient(x, factor):
        return x.detach() + (x - x.detach()) * factor

    def normalise(x, weight, bias, eps, wrong=()):
        centred = x if "rms-norm" in wrong else x - x.mean(-1, keepdim=True)
        variance = (centred * centred).mean(-1, keepdim=True)
        if "unbiased-variance" in wrong:
            variance = variance * (x.shape[-1] / (x.shape[-1] - 1))
        unit = centred / (variance.sqrt() + 1e-5 if "eps-outside-root" in wrong else (variance + eps).sqrt())
        return (unit if "no-gain" in wrong else unit * weight) + bias

    class HandwrittenNorm(nn.LayerNorm):
        def forward(self, x):
            return normalise(x, self.weight, self.bias, self.own_eps)

    class Layer(ops.Module):
        def __init__(self, config, wrong):
            super().__init__()
            size, inner = config.hidden_size, config.intermediate_size
            self.wrong, self.heads, self.rate = wrong, config.num_attention_heads, config.hidden_dropout_prob
            eps = 1e-5 if "eps-both" in wrong else config.layer_norm_eps
            projections = holder(**{name: nn.Linear(size, size) for name in ("query", "key", "value")})
            self.attention = holder(
                output=holder(dense=nn.Linear(size, size), LayerNorm=self.new_norm(size, eps))
            )
            self.attention.self = projections
            self.intermediate = holder(dense=nn.Linear(size, inner))
            second = self.new_norm(size, 3.7e-7 if "eps-odd" in wrong else eps)
            self.output = holder(dense=nn.Linear(inner, size), LayerNorm=second)
            self.copy = ops.numpy(ops.matrix(self.output.dense.weight)).copy()

        def new_norm(self, size, eps):
            norm = (HandwrittenNorm if style == "handwritten" else nn.LayerNorm)(size, eps)
            norm.own_eps = eps
            return norm

        def dense(self, module, x, transposed=False, half=False, bias=1):
            half = half or "tf32" in self.wrong
            if calls_modules and not transposed and not half and bias == 1:
                return module(x)
            matrix = ops.matrix(module.weight)
            matrix = matrix.T if transposed else matrix
            return (to_half(x) @ to_half(matrix) if half else x @ matrix) + bias * module.bias

        def norm(self, module, x, first=False):
            odd = self.wrong & {
                "unbiased-variance",
                "eps-outside-root",
                "rms-norm",
                "no-gain",
                "gain-as-bias",
            }
            if calls_modules and not (odd and first):
                return module(x)
            if style == "functions-only" and not (odd and first):
                return functional.layer_norm(x, x.shape[-1:], module.weight, module.bias, module.own_eps)
            bias = module.weight if first and "gain-as-bias" in odd else module.bias
            return normalise(x, module.weight, bias, module.own_eps, odd if first else ())

        def attend(self, x, mask):
            wrong, own = self.wrong, self.attention.self
            q, v = self.dense(own.query, x), self.dense(own.value, x)
            k = self.dense(own.key, x, transposed="transposed-key" in wrong)
            if "interleaved" in wrong:
                fused = lib.concat([q, k, v], -1).reshape([*x.shape[:2], self.heads, 3, -1])
                q, k, v = (fused[:, :, :, part] for part in range(3))
            axes = (1, 2, 0, 3) if style == "time-major" else (0, 2, 1, 3)
            q, k, v = (ops.permute(t.reshape([*x.shape[:2], self.heads, -1]), *axes) for t in (q, k, v))
            k, v = (v, k) if "swapped-kv" in wrong else (k, v)
            q, k, v = map(to_half, (q, k, v)) if "tf32" in wrong else (q, k, v)
            scale = 1 if "no-scale" in wrong else 0.2137 if "odd-scale" in wrong else q.shape[-1] ** -0.5
            scores = q @ ops.permute(k, 0, 1, 3, 2) * scale + self.mask_bias(mask, x)
            weights = functional.softmax(scores, -2 if "softmax-over-queries" in wrong else -1)
            weights = functional.dropout(weights, self.rate, training="dropout-attention" in wrong)
            context = (to_half(weights) if "tf32" in wrong else weights) @ v
            context = lib.roll(context, 1, 1) if "rolled-heads" in wrong else context
            context = context.detach() if "detached" in wrong else context
            context = ops.permute(context, *np.argsort(axes).tolist()).reshape(x.shape)
            out = self.dense(self.attention.output.dense, context, transposed="transposed-output" in wrong)
            out = scaled_gradient(out, 1 / 0.9) if "gradient-branch" in wrong else out
            return functional.dropout(out, 0.15, training="dropout" in wrong)

        def mask_bias(self, mask, like):
            keep = ops.numpy(mask)[:, None, None, :].astype(np.float64)
            with np.errstate(invalid="ignore"):
                biases = {
                    "mask-inverted": keep * -1e4,
                    "mask-inverted-inf": np.where(keep, -np.inf, 0),
                    "mask-added": keep,
                    "mask-ignored": keep * 0,
                    "nan": (1 - keep) * -np.inf,
                    "window": (1 - keep * np.tri(keep.shape[-1], k=4)) * -1e4,
                    "causal": (1 - keep * np.tri(keep.shape[-1])) * -1e4,
                }
            return ops.array(
                next((biases[name] for name in self.wrong & biases.keys()), (1 - keep) * -1e4), like
            )

        def feed_forward(self, x):
            wrong, first = self.wrong, self.intermediate.dense
            bias = 0 if "no-bias" in wrong else 2 if "bias-twice" in wrong else 1
            if "gradient-weight" in wrong:
                z = x @ scaled_gradient(ops.matrix(first.weight), 2) + first.bias
            else:
                z = self.dense(first, x, half="half-ffn" in wrong, bias=bias)
            activations = {
                "tanh": ops.tanh_gelu,
                "relu": functional.relu,
                "no-activation": lambda z: z,
                "quick-gelu": lambda z: z * functional.sigmoid(1.702 * z),
            }
            plain = (
                (lambda z: z * 0.5 * (1 + lib.erf(z / math.sqrt(2))))
                if style == "handwritten"
                else functional.gelu
            )
            z = next((activations[name] for name in wrong & activations.keys()), plain)(z)
            if "stale" in wrong:
                return z @ ops.array(self.copy, z) + self.output.dense.bias
            out = self.dense(self.output.dense, z)
            if "dropout-by-hand" in wrong:
                out = out * ops.array(np.random.default_rng().random(out.shape) > 0.2, out) / 0.8
            if "faint-noise" in wrong:
                out = out * ops.array(1 + 3e-4 * np.random.default_rng(0).normal(size=out.shape), out)
            if "one-token" in wrong:
                factors = np.ones(out.shape)
                factors[0, 0] = 1.01
                out = out * ops.array(factors, out)
            return out

        def compute(self, x, mask):
            wrong, first, second = self.wrong, self.attention.output.LayerNorm, self.output.LayerNorm
            if "pre-norm" in wrong:
                x = x + self.attend(self.norm(first, x), mask)
                return x + self.feed_forward(self.norm(second, x))
            x = scaled_gradient(x, 0.5) if "gradient-input" in wrong else x
            x = self.norm(
                first, (x * 0.9 if "weak-residual" in wrong else x) + self.attend(x, mask), first=True
            )
            y = self.norm(second, self.feed_forward(x) + (0 if "no-residual" in wrong else x))
            return scaled_gradient(y, 2) if "gradient-output" in wrong else y

        def forward(self, x, mask):
            return self.compute(x, mask)

    class Encoder(ops.Module):
        def __init__(self, config):
            super().__init__()
            planted = [(faults or {}).get(index, ()) for index in range(config.num_hidden_layers)]
            self.layer = ops.List(
                [Layer(config, {wrong} if isinstance(wrong, str) else set(wrong)) for wrong in planted]
            )

        def forward(self, x, mask):
            x = ops.permute(x, 1, 0, 2) if style == "time-major" else x
            for layer in self.layer:
                x = (
                    layer.compute(x, mask)
                    if style in ("flat", "functions-only", "opaque")
                    else layer(x, mask)
                )
            return ops.permute(x, 1, 0, 2) if style == "time-major" else x

    return Encoder


def torch_encoder(config, **options):
    nn = importlib.import_module("torch").nn
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    options = {"activation": "gelu", "layer_norm_eps": config.layer_norm_eps} | options
    return nn.TransformerEncoder(
        nn.TransformerEncoderLayer(*sizes, **options), config.num_hidden_layers, enable_nested_tensor=False
    )


def found(report):
    result = report.targets[0]
    return result.cause, result.first_divergence and (
        result.first_divergence.layer,
        result.first_divergence.name,
    )


def correct(config):
    return port()(config)


def relu_in_layer_1(config):
    return port(faults={1: "relu"})(config)
