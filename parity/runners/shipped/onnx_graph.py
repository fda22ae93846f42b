"""ONNX files, through ONNX Runtime on the CPU."""

import contextlib
import copy
import graphlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import external_data_helper, helper, numpy_helper

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners.shipped.onnx_int8 import Unrounded
from bert_parity.parity.runners.shipped.program import Arrays, Graph, Input, ancestors, is_real

_SHAPE_ONLY = ("Shape", "Size")
_COMPUTED = ":computed"  # After the name of a tensor that is fed.


def load(path: Path) -> Graph:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.graph.node:
        raise ValueError("it holds no graph")
    _require_external_data(model, path)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return _File(model, path)


class _Steps(Graph):
    """ONNX nodes. Each call of `tensors` builds a model of those that it needs."""

    _optimised = False

    def __init__(self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], stored: Arrays) -> None:
        """`model` gives the inputs, the outputs and the opsets."""
        self._model, self._nodes, self._stored = model, nodes, stored
        self.inputs = [_input(item) for item in model.graph.input if item.name not in stored]
        self.outputs = {item.name: item.name for item in model.graph.output}
        self.constants = stored
        self._needs = {name: list(_read_by(node)) for node in nodes for name in node.output if name}
        shapes = {name for node in nodes if node.op_type in _SHAPE_ONLY for name in node.output}
        self.reads = {name: [] if name in shapes else needs for name, needs in self._needs.items()}
        self._last: tuple[object, onnxruntime.InferenceSession] | None = None

    def describe(self, header: Header) -> None:
        header.framework, header.backend, header.device = "onnxruntime", "onnxruntime", "cpu"
        header.versions["onnxruntime"] = onnxruntime.__version__

    def run(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return self._computed(arrays, list(self.outputs), {})

    def tensors(self, arrays: Arrays, wanted: Collection[str], fed: Arrays) -> dict[str, np.ndarray]:
        # In a graph without rounding, a quantised constant still counts steps.
        fed = {name: array / self.steps[name] if name in self.steps else array for name, array in fed.items()}
        return {name: array for name, array in self._computed(arrays, wanted, fed).items() if is_real(array)}

    def _computed(self, arrays: Arrays, wanted: Collection[str], fed: Arrays) -> dict[str, np.ndarray]:
        needed = ancestors(self._needs, wanted, fed)
        read = {source for name in needed for source in self._needs.get(name, ())}
        stored = {name: array for name, array in self._stored.items() if name in read}
        # As inputs the weights are not copied, so a session opens at once. Only constants are fused, though.
        weights = {} if self._optimised else {name: item for name, item in stored.items() if item.ndim > 1}
        given = {name: array for name, array in {**arrays, **weights, **fed}.items() if name in read}
        if not self._last or self._last[0] != (tuple(wanted), tuple(fed)):
            graph = helper.make_graph(
                [_renamed(node, fed) for node in self._nodes if needed.intersection(node.output)],
                "part",
                [_declared(name, array, name in stored) for name, array in given.items()],
                [onnx.ValueInfoProto(name=name + _COMPUTED * (name in fed)) for name in wanted],
                [numpy_helper.from_array(array, name) for name, array in stored.items() if name not in given],
            )
            model = helper.make_model(
                graph, opset_imports=self._model.opset_import, ir_version=max(4, self._model.ir_version)
            )
            self._last = (tuple(wanted), tuple(fed)), _session(model.SerializeToString(), self._optimised)
        return dict(zip(wanted, self._last[1].run(None, given), strict=True))


class _File(_Steps):
    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        folder, nodes = str(path.parent), []
        stored = {item.name: numpy_helper.to_array(item, folder) for item in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                stored[node.output[0]] = numpy_helper.to_array(node.attribute[0].t, folder)
            else:
                nodes.append(copy.deepcopy(node))
        ends = helper.make_graph([], "", model.graph.input, model.graph.output)
        frame = helper.make_model(ends, opset_imports=model.opset_import, ir_version=model.ir_version)
        super().__init__(frame, _in_running_order(nodes), stored)
        self._unrounded = Unrounded(self._nodes, stored, path)
        self.quantisation, self.steps = self._unrounded.quantisation, self._unrounded.steps
        self.constants = stored | self._unrounded.values
        self._optimised = self.quantisation is not None
        try:
            self._session = _session(str(path), optimised=True)
        except Exception as error:
            raise InputError(
                f"{path}: ONNX Runtime {onnxruntime.__version__} cannot load it ({first_line(error)}). "
                "Export it again, for the CPU and with an opset that this version has."
            ) from error

    def run(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return dict(zip(self.outputs, self._session.run(list(self.outputs), dict(arrays)), strict=True))

    def without_rounding(self, constants: Arrays) -> Graph:
        unrounded = self._unrounded
        graph = _Steps(self._model, unrounded.nodes, {**self._stored, **unrounded.in_steps(constants)})
        graph.constants, graph.private = {**self.constants, **constants}, unrounded.private
        graph.steps = self.steps
        return graph


def _session(model: str | bytes, optimised: bool) -> onnxruntime.InferenceSession:
    # Without VNNI, x86 sums pairs of int8 products in 16 bits. The verdict is on the file, not on this CPU.
    # The rewrite that avoids this cannot load some QDQ graphs, which then run as they are.
    with contextlib.suppress(Exception):
        return _opened(model, optimised, wide_sums=True)
    return _opened(model, optimised, wide_sums=False)


def _opened(model: str | bytes, optimised: bool, wide_sums: bool) -> onnxruntime.InferenceSession:
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    options.log_severity_level = 4  # Errors arrive as exceptions.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The oracle needs the cores.
    options.add_session_config_entry("session.x64quantprecision", str(int(wide_sums)))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _require_external_data(model: onnx.ModelProto, path: Path) -> None:
    for tensor in filter(external_data_helper.uses_external_data, model.graph.initializer):
        place = external_data_helper.ExternalDataInfo(tensor)
        if not (data := path.parent / place.location).is_file():
            raise InputError(
                f"{path}: its external data file {place.location} is missing. Put it beside the model."
            )
        if data.stat().st_size < (place.offset or 0) + (place.length or 0):
            raise InputError(f"{path}: its external data file {place.location} is truncated. Copy it again.")


def _input(value: onnx.ValueInfoProto) -> Input:
    kind = value.type.tensor_type
    if not kind.elem_type:
        return Input(value.name, np.dtype(object), ())
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in kind.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    return Input(value.name, dtype, shape if kind.HasField("shape") else None)


def _declared(name: str, array: np.ndarray, fixed: bool) -> onnx.ValueInfoProto:
    shape = array.shape if fixed else [None] * array.ndim
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    """With what the branches of an If or the body of a Loop take from outside."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


def _renamed(node: onnx.NodeProto, fed: Collection[str]) -> onnx.NodeProto:
    if any(name in fed for name in node.output):
        node = copy.deepcopy(node)
        node.output[:] = [name + _COMPUTED * (name in fed) for name in node.output]
    return node


def _in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """ONNX Runtime accepts nodes in any order, and its own tools leave them so."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    before = {
        index: [makers[name] for name in _read_by(node) if name in makers] for index, node in enumerate(nodes)
    }
    return [nodes[index] for index in graphlib.TopologicalSorter(before).static_order()]
