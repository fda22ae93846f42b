"""Reading an ONNX graph's int8 scheme, and rewriting the graph so that it rounds nothing.

An integer tensor becomes a float32 one that counts steps from its zero point, whole or not. Every scale and
every zero point still acts where it did, so a wrong one still gives a wrong result.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.precision import Quantisation
from bert_parity.parity.runners.shipped.program import Arrays

Node = onnx.NodeProto

_MOVES = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_LINEAR = ("Add", "Conv", "Gemm", "MatMul")
_NORMS = ("LayerNormalization", "ReduceMean")  # The second is the first step of one that is spelled out.
_UNCOVERED = ("QLinear", "QGemm", "QOrdered", "MatMulNBits", "MatMulBnb4", "GatherBlockQuant")
# A calibrated range has to hold every batch, and a symmetric one both signs: one batch may use half of it.
_STATIC_LEVELS = 128
_COVERED = "Dynamic and QDQ int8 are covered: quantise with quantize_dynamic, or with QuantFormat.QDQ."


class Unrounded:
    """
    Attributes:
        nodes: The rewritten graph. The model's own tensors keep their names.
        private: Its tensors that count steps, or that are new.
        values, steps: Of each quantised constant, in real numbers.
        quantisation: None if the graph has none.
    """

    def __init__(self, nodes: Sequence[Node], stored: Arrays, path: Path) -> None:
        self._stored, self._path = stored, path
        self._makers = {name: node for node in nodes for name in node.output}
        self._readers = {name: node for node in reversed(nodes) for name in node.input}
        self._zero_points: dict[str, str] = {}  # For each source of integers, the one that it counts from.
        self._added: dict[str, np.ndarray] = {}
        self.nodes: list[Node] = []
        self.private: set[str] = set()
        self.values: dict[str, np.ndarray] = {}
        self.steps: dict[str, np.ndarray] = {}
        rewrites: dict[str, Callable[[Node], None]] = {
            "QuantizeLinear": self._quantise,
            "DynamicQuantizeLinear": self._quantise_dynamically,
            "DequantizeLinear": self._dequantise,
            "MatMulInteger": self._integer_product,
            "ConvInteger": self._integer_product,
            "MatMulIntegerToFloat": self._scaled_product,
            "DynamicQuantizeMatMul": self._dynamic_product,
            "QAttention": self._attention,
            "QEmbedLayerNormalization": self._embeddings,
        }
        self._only_dense = True  # Whether every product of integers has stored weights.
        for node in nodes:
            if node.op_type.startswith(_UNCOVERED):
                raise self._refusal(f"the operator {node.op_type}")
            if node.op_type in _MOVES and node.input[0] in self.private:
                self.private.update(node.output)
            rewrites.get(node.op_type, self.nodes.append)(node)
        self.quantisation = self._scheme({node.op_type for node in nodes} & rewrites.keys())

    def in_steps(self, constants: Arrays) -> dict[str, np.ndarray]:
        """The constants that `nodes` read in place of the stored ones, given their real values."""
        values = {**self.values, **constants}
        return self._added | {
            name: (values[name] / self.steps[name]).astype(np.float32) for name in self.steps
        }

    def _scheme(self, operators: set[str]) -> Quantisation | None:
        if "QuantizeLinear" in operators:
            norms = (node for node in self.nodes if node.op_type in _NORMS)
            rounds_sums = any(self._made_by(node.input[0]) == "DequantizeLinear" for node in norms)
            name = "static int8 (QDQ)"
            return Quantisation(name, _STATIC_LEVELS, products=True, everywhere=rounds_sums, static=True)
        if operators & {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}:
            return Quantisation("dynamic int8", 256, products=not self._only_dense)
        return Quantisation("int8 weights") if operators else None

    def _quantise(self, node: Node) -> None:
        x, scale, zero_point = _inputs(node, 3)
        self._require_integers(node, zero_point)
        steps = self._new("Div", x, self._along_axis(node, scale))
        zero = self._stored.get(zero_point, np.zeros((), np.uint8))
        if (zero == np.iinfo(zero.dtype).min).all():
            # The range starts at 0. After a linear step that is how a ReLU is kept. Elsewhere the lowest
            # value merely rounded to 0, and what lies a whole step lower is lost, as a mask may be.
            is_relu = self._made_by(x) in _LINEAR
            lost = self._new("Less", steps, self._constant(0.0 if is_relu else -1.0))
            steps = self._new("Where", lost, self._constant(0.0), steps)
        self._finish(node, steps, private=True)
        self._zero_points[node.output[0]] = zero_point

    def _quantise_dynamically(self, node: Node) -> None:
        steps, scale, zero_point = node.output
        self.nodes.append(helper.make_node(node.op_type, node.input, [f"{steps}:whole", scale, zero_point]))
        self.private.add(f"{steps}:whole")
        self._finish(node, self._new("Div", node.input[0], scale), private=True)
        self._zero_points[steps] = zero_point

    def _dequantise(self, node: Node) -> None:
        x, scale, zero_point = _inputs(node, 3)
        self._require_integers(node, x)
        self._finish(node, self._real(x, self._along_axis(node, scale), self._along_axis(node, zero_point)))

    def _integer_product(self, node: Node) -> None:
        left, right, left_zero, right_zero = _inputs(node, 4)
        self._only_dense &= self._source(right) in self._stored
        steps = self._steps(left, "", left_zero), self._steps(right, self._weights_scale(node), right_zero)
        self._replace(node, node.op_type.removesuffix("Integer"), steps)
        self.private.update(node.output)

    def _scaled_product(self, node: Node) -> None:
        left, right, left_scale, right_scale, left_zero, right_zero, bias = _inputs(node, 7)
        self._only_dense &= self._source(right) in self._stored
        self._dense(
            node, self._real(left, left_scale, left_zero), self._real(right, right_scale, right_zero), bias
        )

    def _dynamic_product(self, node: Node) -> None:
        x, weights, scale, zero_point, bias = _inputs(node, 5)
        self._dense(node, x, self._real(weights, scale, zero_point), bias)

    def _dense(self, node: Node, x: str, weights: str, bias: str) -> None:
        product = self._new("MatMul", x, weights)
        self._finish(node, self._new("Add", product, bias) if bias else product)

    def _attention(self, node: Node) -> None:
        x, weights, bias, x_scale, weights_scale, mask, x_zero, weights_zero = _inputs(node, 8)
        operands = self._real(x, x_scale, x_zero), self._real(weights, weights_scale, weights_zero)
        self._replace(node, "Attention", [*operands, bias, mask])

    def _embeddings(self, node: Node) -> None:
        ids, types, *rest = _inputs(node, 18)
        stored, mask, scales, zero_points = rest[:5], rest[5], rest[6:11], rest[11:]
        real = [parts[0] and self._real(*parts) for parts in zip(stored, scales, zero_points, strict=True)]
        self._replace(node, "EmbedLayerNormalization", [ids, types, *real, mask])

    def _real(self, integers: str, scale: str, zero_point: str) -> str:
        return self._new("Mul", self._steps(integers, scale, zero_point), scale)

    def _steps(self, integers: str, scale: str, zero_point: str) -> str:
        """How many steps each element is from `zero_point`. Only a constant needs its `scale`."""
        source = self._source(integers)
        if source in self._stored and source not in self._zero_points:
            self._read_constant(source, scale, zero_point)
        if source not in self._zero_points:
            raise self._refusal(f"the integers in {source}, which no known step makes")
        if (counted_from := self._zero_points[source]) == zero_point:
            return integers
        zeros = (
            self._new("Cast", name or self._constant(0.0), to=onnx.TensorProto.FLOAT)
            for name in (counted_from, zero_point)
        )
        return self._new("Add", integers, self._new("Sub", *zeros))

    def _read_constant(self, name: str, scale: str, zero_point: str) -> None:
        known, integers = {"": np.zeros(()), **self._stored, **self._added}, self._stored[name]
        if not scale or scale not in known or zero_point not in known or known[scale].dtype != np.float32:
            raise self._refusal(f"the weights {name}, which have no constant float32 scale")
        self._zero_points[name] = zero_point
        self.steps[name] = np.broadcast_to(known[scale], integers.shape)
        self.values[name] = (integers.astype(np.float32) - known[zero_point].astype(np.float32)) * known[
            scale
        ]

    def _made_by(self, tensor: str) -> str:
        return self._makers[tensor].op_type if tensor in self._makers else ""

    def _source(self, integers: str) -> str:
        """Behind the steps that only move them."""
        while self._made_by(integers) in _MOVES:
            integers = self._makers[integers].input[0]
        return integers

    def _weights_scale(self, product: Node) -> str:
        """From what follows an integer product: Mul(Cast(product), Mul(the input's scale, the weights'))."""
        node: Node | None = product
        for _ in range(3):
            if (node := node and self._readers.get(node.output[0])) and node.op_type == "Mul":
                makers = [self._makers.get(name) for name in node.input]
                inner = [name for maker in makers if maker and maker.op_type == "Mul" for name in maker.input]
                if scales := [name for name in (*node.input, *inner) if name in self._stored]:
                    return scales[0]
        return ""

    def _along_axis(self, node: Node, name: str) -> str:
        """A scale or a zero point, shaped to broadcast along the node's axis."""
        array, x = self._stored.get(name), self._stored.get(node.input[0])
        if array is None or array.size == 1:
            return name
        if x is None and (maker := self._makers.get(node.input[0])):  # Weights that are quantised as it runs.
            x = self._stored.get(maker.input[0]) if maker.op_type == "QuantizeLinear" else None
        axis = _attributes(node).get("axis", 1)
        if array.ndim > 1 or (x is None and axis != -1):
            raise self._refusal(f"the scales of {node.input[0]}, which are by block or by an inner axis")
        shaped = f"{name}:axis{axis}"
        self._added[shaped] = array.reshape(-1, *[1] * (0 if x is None else x.ndim - 1 - axis % x.ndim))
        return shaped

    def _require_integers(self, node: Node, name: str) -> None:
        if name in self._stored and self._stored[name].dtype.kind not in "iu":
            raise self._refusal(f"{node.op_type} with {self._stored[name].dtype}")

    def _new(self, operator: str, *inputs: str, **attributes: int) -> str:
        name = f"unrounded:{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))  # type: ignore[arg-type]
        self.private.add(name)
        return name

    def _constant(self, value: float) -> str:
        self._added[name := f"unrounded:{value:+}"] = np.array(value, np.float32)
        return name

    def _finish(self, node: Node, result: str, private: bool = False) -> None:
        self.nodes.append(helper.make_node("Identity", [result], node.output[:1]))
        self.private.update(node.output[:1] if private else ())

    def _replace(self, node: Node, operator: str, inputs: Sequence[str]) -> None:
        self.nodes.append(helper.make_node(operator, inputs, node.output, domain=node.domain))
        self.nodes[-1].attribute.extend(node.attribute)

    def _refusal(self, what: str) -> InputError:
        return InputError(f"{self._path}: its quantisation cannot be judged, because of {what}. {_COVERED}")


def _inputs(node: Node, count: int) -> list[str]:
    """With "" for each that is left out."""
    return [*node.input, *[""] * count][:count]


def _attributes(node: Node) -> dict[str, int]:
    return {attribute.name: attribute.i for attribute in node.attribute}
