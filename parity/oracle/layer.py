"""One encoder layer, forward and backward (Devlin et al., 2018; Vaswani et al., 2017, section 3):

    a = LayerNorm(x + dropout(Attention(x) Wo + bo))
    y = LayerNorm(a + dropout(activation(a W1 + b1) W2 + b2))

The tokens of all sequences are the rows of one [tokens, width] array.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bert_parity.parity.core.arrays import Array, module_of
from bert_parity.parity.core.tensors import BACKWARD, FORWARD
from bert_parity.parity.oracle.activations import ACTIVATIONS
from bert_parity.parity.oracle.arithmetic import Exact

# Called with each tensor's direction, name and value. The computation goes on with what it returns.
Tap = Callable[[str, str, Array], Array]
Saved = dict[str, Array]

PROJECTIONS = ("query", "key", "value")


def untapped(direction: str, name: str, value: Array) -> Array:
    return value


@dataclass(frozen=True)
class Masks:
    """A layer's dropout: true where an element is kept, and the factor on those."""

    attention: Sequence[Array]  # For each sequence, [heads, queries, keys].
    attention_output: Array
    ffn_output: Array
    scale: float


@dataclass(frozen=True)
class Layer:
    """
    Attributes:
        weights: Under their canonical short names, with dense weights as [out, in].
        lengths: The rows of each sequence.
        eps: Of "attention_norm" and of "ffn_norm".
        scale: The factor on attention scores.
        key_bias: For each row, what is added to the scores that it gets as a key.
    """

    weights: Mapping[str, Array]
    lengths: Sequence[int]
    heads: int
    activation: str
    eps: Mapping[str, float]
    scale: float
    key_bias: Array | None = None
    masks: Masks | None = None
    arithmetic: Exact = field(default_factory=Exact)
    tap: Tap = untapped

    def forward(self, x: Array) -> tuple[Array, Saved]:
        """The output, and what `backward` needs."""
        saved: Saved = {}
        x = self._note("input", x)
        a = self.sublayer("attention", self.attention, x, saved)
        return self._note("output", self.sublayer("ffn", self.feed_forward, a, saved)), saved

    def sublayer(self, block: str, branch: Callable[[Array, Saved], Array], x: Array, saved: Saved) -> Array:
        total = self._note(f"{block}.residual", self.add(block, x, branch(x, saved)))
        return self._note(f"{block}.norm", self.norm(f"{block}_norm", total, saved))

    def add(self, block: str, x: Array, branch: Array) -> Array:
        projection = self._note(f"{block}.projection", self._drop(f"{block}_output", branch))
        return self.arithmetic.rounded(self._note(f"{block}.skip", x) + projection)

    def attention(self, x: Array, saved: Saved) -> Array:
        q, k, v = (self._note(f"attention.{name}", self._dense(name, x, saved)) for name in PROJECTIONS)
        context = module_of(x).empty_like(v)
        for sequence, rows in self._sequences():
            weights = self._drop_attention(sequence, self._probabilities(self._scores(q, k, rows), rows))
            context[rows] = self._join(self.arithmetic.product("context", weights, self._split(v[rows])))
        saved.update(q=q, k=k, v=v)
        return self._dense("attention_output", self._note("attention.context", context), saved)

    def feed_forward(self, x: Array, saved: Saved) -> Array:
        saved["preactivation"] = z = self._note("ffn.preactivation", self._dense("ffn_in", x, saved))
        activated = self.arithmetic.rounded(ACTIVATIONS[self.activation].value(z, self.arithmetic))
        return self._dense("ffn_out", self._note("ffn.activation", activated), saved)

    def norm(self, module: str, x: Array, saved: Saved) -> Array:
        saved[module] = x
        unit, _ = standardise(x, self.eps[module])
        return self.arithmetic.rounded(
            unit * self.weights[f"{module}.weight"] + self.weights[f"{module}.bias"]
        )

    def _dense(self, module: str, x: Array, saved: Saved) -> Array:
        saved[module] = x
        product = self.arithmetic.product(module, x, self.weights[f"{module}.weight"].T)
        return self.arithmetic.rounded(product + self.weights[f"{module}.bias"])

    def _scores(self, q: Array, k: Array, rows: slice) -> Array:
        """Q Kᵀ / √d for one sequence: [heads, queries, keys]."""
        products = self.arithmetic.product(
            "scores", self._split(q[rows]), self._split(k[rows]).swapaxes(1, 2)
        )
        return self.arithmetic.rounded(products * self.scale)

    def _probabilities(self, scores: Array, rows: slice) -> Array:
        if self.key_bias is not None:
            scores = scores + self.key_bias[rows].astype(scores.dtype)
        powers = module_of(scores).exp(scores - scores.max(axis=-1, keepdims=True))
        return self.arithmetic.rounded(powers / powers.sum(axis=-1, keepdims=True))

    def backward(self, saved: Saved, dy: Array) -> Array:
        """The input's gradient. The parameters' gradients go to the tap."""
        da = self._sublayer_backward("ffn", self._feed_forward_backward, self._back("output", dy), saved)
        return self._back("input", self._sublayer_backward("attention", self._attention_backward, da, saved))

    def _sublayer_backward(
        self, block: str, branch: Callable[[Array, Saved], Array], dy: Array, saved: Saved
    ) -> Array:
        dy = self._back(f"{block}.norm", dy)
        dtotal = self._back(f"{block}.residual", self._norm_backward(f"{block}_norm", dy, saved))
        dprojection = self._drop(f"{block}_output", self._back(f"{block}.projection", dtotal))
        dbranch = self._back(f"{block}.branch", branch(dprojection, saved))
        return self.arithmetic.rounded(self._back(f"{block}.skip", dtotal) + dbranch)

    def _attention_backward(self, dy: Array, saved: Saved) -> Array:
        product, rounded = self.arithmetic.product, self.arithmetic.rounded
        dcontext = self._back("attention.context", self._dense_backward("attention_output", dy, saved))
        q, k, v, context = saved["q"], saved["k"], saved["v"], saved["attention_output"]
        dq, dk, dv = (module_of(dy).empty_like(dcontext) for _ in PROJECTIONS)
        for sequence, rows in self._sequences():
            scores, dout = self._scores(q, k, rows), self._split(dcontext[rows])
            p = self.arithmetic.rebuilt(self._probabilities(scores, rows), scores, dout.shape[-1])
            dv[rows] = self._join(product("dv", self._drop_attention(sequence, p).swapaxes(1, 2), dout))
            dp = self._drop_attention(sequence, product("dp", dout, self._split(v[rows]).swapaxes(1, 2)))
            # Softmax's Jacobian needs the row sums of P * dP, which are those of O * dO.
            mean = (self._split(context[rows]) * dout).sum(axis=-1, keepdims=True)
            dscores = self._back("attention.scores", rounded(rounded(p * (dp - mean)) * self.scale))
            dq[rows] = self._join(product("dq", dscores, self._split(k[rows])))
            dk[rows] = self._join(product("dk", dscores.swapaxes(1, 2), self._split(q[rows])))
        dx = 0
        for name, gradient in zip(PROJECTIONS, (dq, dk, dv), strict=True):
            dx = rounded(dx + self._dense_backward(name, self._back(f"attention.{name}", gradient), saved))
        return dx

    def _feed_forward_backward(self, dy: Array, saved: Saved) -> Array:
        slope = ACTIVATIONS[self.activation].slope(saved["preactivation"], self.arithmetic)
        dz = slope * self._back("ffn.activation", self._dense_backward("ffn_out", dy, saved))
        return self._dense_backward(
            "ffn_in", self._back("ffn.preactivation", self.arithmetic.rounded(dz)), saved
        )

    def _norm_backward(self, module: str, dy: Array, saved: Saved) -> Array:
        unit, deviation = standardise(saved[module], self.eps[module])
        self._back(f"{module}.weight", self.arithmetic.total(dy * unit))
        self._back(f"{module}.bias", self.arithmetic.total(dy))
        dunit = dy * self.weights[f"{module}.weight"]
        return self.arithmetic.rounded(standardise_backward(dunit, unit, deviation))

    def _dense_backward(self, module: str, dy: Array, saved: Saved) -> Array:
        self._back(f"{module}.weight", self.arithmetic.product("dw", dy.T, saved[module]))
        self._back(f"{module}.bias", self.arithmetic.total(dy))
        return self.arithmetic.product("dx", dy, self.weights[f"{module}.weight"])

    def _drop(self, site: str, x: Array) -> Array:
        if self.masks is None:
            return x
        return self.arithmetic.rounded(x * getattr(self.masks, site) * self.masks.scale)

    def _drop_attention(self, sequence: int, x: Array) -> Array:
        if self.masks is None:
            return x
        return self.arithmetic.rounded(x * self.masks.attention[sequence] * self.masks.scale)

    def _sequences(self) -> Iterator[tuple[int, slice]]:
        start = 0
        for sequence, length in enumerate(self.lengths):
            if length:
                yield sequence, slice(start, start + length)
            start += length

    def _split(self, x: Array) -> Array:
        """[length, width] to [heads, length, head size]."""
        return x.reshape(len(x), self.heads, -1).swapaxes(0, 1)

    def _join(self, x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], -1)

    def _note(self, name: str, value: Array) -> Array:
        return self.tap(FORWARD, name, value)

    def _back(self, name: str, gradient: Array) -> Array:
        return self.tap(BACKWARD, name, gradient)


def standardise(x: Array, eps: float) -> tuple[Array, Array]:
    """Each row with mean 0 and variance 1, and the deviation by which it was divided."""
    centred = x - x.mean(axis=-1, keepdims=True)
    deviation = module_of(x).sqrt((centred * centred).mean(axis=-1, keepdims=True) + eps)
    return centred / deviation, deviation


def standardise_backward(dunit: Array, unit: Array, deviation: Array) -> Array:
    along = (dunit * unit).mean(axis=-1, keepdims=True)
    return (dunit - dunit.mean(axis=-1, keepdims=True) - unit * along) / deviation
