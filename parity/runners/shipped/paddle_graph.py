"""Paddle inference models, on the CPU: Paddle 3's MODEL.json, and the older MODEL.pdmodel."""

import contextlib
import json
from abc import abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import inference, static
from paddle.base.data_feeder import convert_dtype

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners.shipped.program import Arrays, Graph, Input, is_real

_SHAPE_ONLY = ("shape", "shape64", "numel", "size", "full_like", "fill_any_like", "fill_zeros_like")
_INPUTS = ("pd_op.data", "pd_op.feed")
_HAS_PIR = int(paddle.__version__.split(".")[0]) != 2  # A development build calls itself 0.0.0.


def load(path: Path) -> Graph:
    is_pir = path.suffix.lower() == ".json"
    if is_pir and "program" not in json.loads(path.read_bytes()):
        raise ValueError("it holds no program")
    if is_pir and not _HAS_PIR:
        raise InputError(
            f"{path}: needs Paddle 3, not {paddle.__version__}. Run: pip install -U paddlepaddle"
        )
    if not (weights := path.with_suffix(".pdiparams")).is_file():
        raise InputError(f"{path}: its weights, {weights.name}, are missing. Put them beside the model.")
    return (_Pir if is_pir else _Legacy)(path, weights)


class _Model(Graph):
    """Paddle Inference gives the outputs. What lies inside comes from the static graph's executor."""

    def __init__(self, path: Path, weights: Path) -> None:
        self._scope = static.Scope()
        with self._static():
            self._executor = static.Executor(paddle.CPUPlace())
            self._program, _, results = static.load_inference_model(str(path.with_suffix("")), self._executor)
            results = self._read(results)
        if any("quantize" in kind for kind in self._kinds):
            raise InputError(
                f"{path}: Paddle's quantisation cannot be judged. Give the model from before it."
            )
        config = inference.Config(str(path), str(weights))
        config.disable_glog_info()
        self._predictor = inference.create_predictor(config)
        self.outputs = dict(zip(self._predictor.get_output_names(), results, strict=True))

    _kinds: list[str]

    @abstractmethod
    def _read(self, results: list[Any]) -> list[str]:
        """Set `inputs`, `reads`, `constants` and `_kinds`, and return the names of the results' tensors."""

    @abstractmethod
    def _cut(self, wanted: Collection[str], fed: Arrays) -> tuple[Any, dict[str, Any]]:
        """A copy of the program with a new input for each tensor in `fed`, and what can be fetched."""

    def describe(self, header: Header) -> None:
        header.framework, header.backend, header.device = "paddle", "cpu", "cpu"
        header.versions["paddle"] = paddle.__version__

    def run(self, arrays: Arrays) -> dict[str, np.ndarray]:
        for name, array in arrays.items():
            self._predictor.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(array))
        self._predictor.run()
        return {name: self._predictor.get_output_handle(name).copy_to_cpu() for name in self.outputs}

    def tensors(self, arrays: Arrays, wanted: Collection[str], fed: Arrays) -> dict[str, np.ndarray]:
        with self._static():
            program, fetched = self._cut(wanted, fed)
            given = {**arrays, **{_fed_name(name): array for name, array in fed.items()}}
            # An executor keeps every program that it has run.
            executor = static.Executor(paddle.CPUPlace())
            found = executor.run(program, given, list(fetched.values())) if fetched else []
        return {name: array for name, array in zip(fetched, found, strict=True) if is_real(array)}

    def _stored(self, name: str) -> np.ndarray:
        return np.array(self._scope.find_var(name).get_tensor())

    @contextlib.contextmanager
    def _static(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if _HAS_PIR and isinstance(self, _Legacy):
                stack.enter_context(paddle.pir_utils.OldIrGuard())
            if paddle.in_dynamic_mode():
                paddle.enable_static()
                stack.callback(paddle.disable_static)
            stack.enter_context(static.scope_guard(self._scope))
            yield


class _Pir(_Model):
    """Only its inputs have names, so each is called after its place in the program."""

    def _read(self, results: list[Any]) -> list[str]:
        values = self._values(self._program)
        names = {value.hash(): name for name, value in values.items()}
        self.inputs, self.reads, self.constants, self._kinds = [], {}, {}, []
        for op in self._program.global_block().ops:
            kind, made = op.name().partition(".")[2], [names[value.hash()] for value in op.results()]
            self._kinds.append(kind)
            if op.name() in _INPUTS:
                self.inputs.append(_input(made[0], op.result(0)))
            elif kind == "parameter":
                self.constants[made[0]] = self._stored(op.attrs()["parameter_name"])
            elif kind != "fetch":
                read = [names.get(value.hash(), "") for value in _operands(op)]
                self.reads |= dict.fromkeys(made, [] if kind in _SHAPE_ONLY else read)
        return [names[value.hash()] for value in results]

    def _cut(self, wanted: Collection[str], fed: Arrays) -> tuple[Any, dict[str, Any]]:
        program = self._program.clone()
        values, block = self._values(program), program.global_block()
        for op in [op for op in block.ops if op.name() == "pd_op.fetch"]:
            block.remove_op(op)
        for name, array in fed.items():
            with static.program_guard(program):
                paddle.pir.set_insertion_point(block.ops[0])
                given = static.data(_fed_name(name), values[name].shape, array.dtype)
            values[name].replace_all_uses_with(given)
        return program, {name: values[name] for name in wanted if _is_dense(values[name])}

    @staticmethod
    def _values(program: Any) -> dict[str, Any]:
        values = {}
        for at, op in enumerate(program.global_block().ops):
            for index, value in enumerate(op.results()):
                values[op.attrs()["name"] if op.name() in _INPUTS else f"{op.name()}.{at}.{index}"] = value
        return values


class _Legacy(_Model):
    def _read(self, results: list[Any]) -> list[str]:
        block = self._program.global_block()
        feeds = sorted((op for op in block.ops if op.type == "feed"), key=lambda op: op.attr("col"))
        steps = [op for op in block.ops if op.type not in ("feed", "fetch")]
        self._kinds = [op.type for op in steps]
        self.inputs = [_input(name, block.var(name)) for op in feeds for name in op.output_arg_names]
        self.reads = {
            name: [] if op.type in _SHAPE_ONLY else op.input_arg_names
            for op in steps
            for slot in op.output_names
            if slot in ("Out", "Y", "Output")  # The others serve the backward pass, and may stay empty.
            for name in op.output(slot)
        }
        read = {name for op in steps for name in op.input_arg_names} - self.reads.keys()
        self.constants = {name: self._stored(name) for name in sorted(read) if block.var(name).persistable}
        return [item.name for item in results]

    def _cut(self, wanted: Collection[str], fed: Arrays) -> tuple[Any, dict[str, Any]]:
        program = self._program.clone()
        block = program.global_block()
        for index in reversed(range(len(block.ops))):
            if block.ops[index].type in ("feed", "fetch"):
                block._remove_op(index)
        for name, array in fed.items():
            block.create_var(name=_fed_name(name), shape=array.shape, dtype=array.dtype)
            for op in block.ops:
                op._rename_input(name, _fed_name(name))
        return program, {name: name for name in wanted if "ARRAY" not in str(block.var(name).type)}


def _input(name: str, value: Any) -> Input:
    shape = tuple(size if size > 0 else None for size in value.shape)
    return Input(name, np.dtype(convert_dtype(value.dtype)), shape)


def _operands(op: Any) -> Iterator[Any]:
    """With what the blocks of a branch or a loop take from outside."""
    yield from op.operands_source()
    for block in op.blocks():
        for inner in block.ops:
            yield from _operands(inner)


def _is_dense(value: Any) -> bool:
    """An op's further results, such as dropout's mask, may stay empty unless something reads them."""
    return (
        value.initialized() and value.is_dense_tensor_type() and (value.index() == 0 or not value.use_empty())
    )


def _fed_name(name: str) -> str:
    return f"{name}.fed"
