"""Models that are not BERT, each written for either framework, with options that plant faults."""

import importlib

import numpy as np

WIDTH, HEADS, WORDS = 24, 3, 61
RENAMED = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj", "gate": "a", "up": "b"}
RENAMED |= {"down": "c", "first_norm": "n1", "second_norm": "n2", "words": "table", "mix": "blend"}


class Library:
    def __init__(self, name):
        self.lib, self.is_torch = importlib.import_module(name), name == "torch"
        self.nn, self.functional = self.lib.nn, self.lib.nn.functional
        self.Module = self.nn.Module if self.is_torch else self.nn.Layer
        self.List = self.nn.ModuleList if self.is_torch else self.nn.LayerList

    def parameter(self, array):
        array = np.float32(array)
        if self.is_torch:
            return self.nn.Parameter(self.lib.tensor(array))
        initial = self.nn.initializer.Assign(array)
        return self.lib.create_parameter(array.shape, "float32", default_initializer=initial)

    def permuted(self, x, *axes):
        return x.permute(axes) if self.is_torch else x.transpose(axes)

    def like(self, x, other):
        return x.to(other.dtype) if self.is_torch else x.astype(other.dtype)

    def linear(self, inputs, outputs, bias=True):
        return self.nn.Linear(inputs, outputs, **{"bias" if self.is_torch else "bias_attr": bias})


def language_model(framework="torch", renamed=False, faults=(), stored_transposed=False):
    """Pre-norm and gated, with a tied head, a random buffer, a bare square matrix and a block run twice.

    `renamed` also declares each module's parts in the opposite order, and returns a tuple.
    """
    own = Library(framework)
    names = RENAMED if renamed else {}

    class Named(own.Module):
        def declare(self, **parts):
            for name, part in list(parts.items())[:: -1 if renamed else 1]:
                setattr(self, names.get(name, name), part)

        def part(self, name):
            return getattr(self, names.get(name, name))

    class Norm(own.Module):
        def __init__(self, eps=1e-6):
            super().__init__()
            self.gain, self.eps = own.parameter(np.ones(WIDTH)), eps

        def forward(self, x):
            return x * own.lib.rsqrt((x * x).mean(-1).unsqueeze(-1) + self.eps) * self.gain

    class Attention(Named):
        def __init__(self, wrong):
            super().__init__()
            self.wrong = wrong
            self.declare(**{name: own.linear(WIDTH, WIDTH) for name in ("query", "key", "value", "out")})

        def forward(self, x, mask):
            order = ("key", "query", "value") if "swapped" in self.wrong else ("query", "key", "value")
            split = [*x.shape[:2], HEADS, -1]
            q, k, v = (own.permuted(self.part(name)(x).reshape(split), 0, 2, 1, 3) for name in order)
            scores = q @ own.permuted(k, 0, 1, 3, 2) * 8**-0.5
            keep = own.like(mask, x)
            if "lengths" in self.wrong:
                keep = own.like(own.lib.ones_like(keep).cumsum(1) <= keep.sum(1).unsqueeze(1), x)
            weights = own.functional.softmax(scores + (keep[:, None, None] - 1) * 1e4, -1)
            weights = weights.detach() if "detached" in self.wrong else weights
            return self.part("out")(own.permuted(weights @ v, 0, 2, 1, 3).reshape(list(x.shape)))

    class Gated(Named):
        def __init__(self, wrong):
            super().__init__()
            self.declare(
                gate=own.linear(WIDTH, 40, False), up=own.linear(WIDTH, 40, False), down=own.linear(40, WIDTH)
            )
            self.activation = own.nn.ReLU() if "relu" in wrong else own.functional.silu

        def forward(self, x):
            return self.part("down")(self.activation(self.part("gate")(x)) * self.part("up")(x))

    class Block(Named):
        def __init__(self, wrong):
            super().__init__()
            second = Norm(1e-3 if "eps" in wrong else 1e-6)
            self.declare(first_norm=Norm(), attention=Attention(wrong), second_norm=second, mlp=Gated(wrong))

        def forward(self, x, mask):
            x = x + self.attention(self.part("first_norm")(x), mask)
            return x + self.mlp(self.part("second_norm")(x))

    class Model(Named):
        def __init__(self):
            super().__init__()
            random = np.random.default_rng(renamed)
            self.register_buffer("offset", own.lib.randn([WIDTH]))
            self.declare(
                words=own.nn.Embedding(WORDS, WIDTH),
                blocks=own.List([Block(()), Block(faults)]),
                mix=own.parameter(random.normal(size=(WIDTH, WIDTH)) / 5),
            )

        def forward(self, input_ids, attention_mask=None):
            mask = own.lib.ones_like(input_ids) if attention_mask is None else attention_mask
            x = self.part("words")(input_ids) + self.offset
            for index in (0, 1, 0):
                x = self.blocks[index](x, mask)
            x = x @ (self.part("mix").T if stored_transposed else self.part("mix"))
            logits = x @ self.part("words").weight.T
            return (x, logits) if renamed else {"hidden": x, "logits": logits}

    return lambda: Model()


def convolutional(framework="torch", eps=1e-5, dropout=True):
    """Without `dropout`, the numbers of its modules shift."""
    own = Library(framework)
    nn, suffix = own.nn, "2d" if framework == "torch" else "2D"
    convolution, norm, pool = (getattr(nn, name + suffix) for name in ("Conv", "BatchNorm", "MaxPool"))

    def build():
        layers = [convolution(3, 8, 3), norm(8), nn.ReLU(), *[nn.Dropout(0.2)] * dropout, pool(2)]
        second = norm(8, **{"eps" if own.is_torch else "epsilon": eps})
        layers += [convolution(8, 8, 3, padding=1), second, nn.ReLU(), convolution(8, 8, 3, padding=1)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(200, 16), nn.Tanh(), nn.Linear(16, 16))

    return build


def images(seed=0):
    return np.random.default_rng(seed).normal(size=(4, 3, 12, 12))


def framework_encoder(framework):
    """Each framework's own pre-norm encoder. PyTorch's fuses its projections, and takes another mask."""
    nn = Library(framework).nn
    if framework == "torch":
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 40, activation="gelu", batch_first=True, norm_first=True
        )
        return lambda: nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, activation="gelu", normalize_before=True)
    return lambda: nn.TransformerEncoder(layer, 2)


def recurrent(framework):
    nn = Library(framework).nn
    options = (
        {"batch_first": True, "bidirectional": True} if framework == "torch" else {"direction": "bidirect"}
    )
    return lambda: nn.LSTM(6, 10, 2, **options)
