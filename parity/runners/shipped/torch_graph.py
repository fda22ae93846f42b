"""Programs saved by `torch.export.save`, on the CPU."""

import importlib
import logging
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners.pytorch import Adapter
from bert_parity.parity.runners.shipped.program import Arrays, Graph, Input, is_real

_SHAPE_ONLY = ("sym_size", "sym_numel", "sym_stride", "_like", "new_", "_assert")
_OUTPUT_MODULES = re.compile(rb"transformers(?:\.\w+)*\.modeling_\w+(?=\.\w*Output)")
_ADAPTER = Adapter("cpu")


def load(path: Path) -> Graph:
    with zipfile.ZipFile(path) as archive:
        if broken := archive.testzip():  # PyTorch does not look at the checksums.
            raise ValueError(f"{broken} fails its checksum")
        if any("/aotinductor/" in name for name in archive.namelist()):
            raise InputError(f"{path}: is compiled by AOTInductor. Give a function that calls it.")
        graphs = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    # A program names the class that its model returned, and PyTorch knows it only once it is imported.
    for module in set(_OUTPUT_MODULES.findall(b"".join(graphs))):
        importlib.import_module(module.decode())
    program = torch.export.load(path)
    if _is_quantised(program):
        raise InputError(
            f"{path}: a quantised program cannot be judged. Give a function that returns its module."
        )
    return _Exported(move_to_device_pass(program, "cpu"))


def _is_quantised(program: torch.export.ExportedProgram) -> bool:
    stored = {**program.state_dict, **program.constants}.values()
    return any(
        "quantize" in str(node.target) for node in program.graph.nodes if node.op == "call_function"
    ) or any(
        type(item).__module__.startswith("torchao") or getattr(item, "dtype", None) == torch.int8
        for item in stored
    )


class _Exported(Graph):
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._program, self._module = program, program.module()
        nodes = {node.name: node for node in program.graph.nodes}
        signature, state = program.graph_signature, {**program.state_dict, **program.constants}
        self._stored = {
            spec.arg.name: state[spec.target] for spec in signature.input_specs if spec.target in state
        }
        given = [spec.arg for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
        # An argument that is no tensor, such as None or a flag, was fixed by the export.
        self._given = {item.name: getattr(item, "value", None) for item in given}
        self.inputs = [
            _input(program, item.name, example)
            for item in given
            if isinstance(example := nodes[item.name].meta.get("val"), torch.Tensor)
        ]
        self._returned = [
            spec.arg.name for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT
        ]
        self._names = _output_names(program.call_spec.out_spec)
        self.outputs = {
            name: tensor for name, tensor in zip(self._names, self._returned, strict=True) if tensor
        }
        self.constants = {
            name: _ADAPTER.array(item)
            for name, item in self._stored.items()
            if isinstance(item, torch.Tensor)
        }
        self.reads = {
            name: [] if _needs_only_shapes(node) else [source.name for source in node.all_input_nodes]
            for name, node in nodes.items()
            if node.op == "call_function"
        }

    def describe(self, header: Header) -> None:
        _ADAPTER.fill_in(header, "cpu")

    def run(self, arrays: Arrays) -> dict[str, np.ndarray]:
        args, kwargs = pytree.tree_unflatten(
            list(self._arguments(arrays).values()), self._program.call_spec.in_spec
        )
        with torch.no_grad():
            leaves = pytree.tree_leaves(self._module(*args, **kwargs))
        results = dict(zip(self._names, leaves, strict=True))
        return {
            name: _ADAPTER.array(item) for name, item in results.items() if isinstance(item, torch.Tensor)
        }

    def tensors(self, arrays: Arrays, wanted: Collection[str], fed: Arrays) -> dict[str, np.ndarray]:
        given, found = self._stored | self._arguments(arrays), {}
        remaining = set(wanted)

        class Watcher(torch.fx.Interpreter):
            def run_node(self, node: torch.fx.Node) -> Any:
                if not remaining:
                    return None
                result = super().run_node(node)
                if node.name in remaining and isinstance(result, torch.Tensor):
                    found[node.name] = _ADAPTER.array(result)
                remaining.discard(node.name)
                # In the computed tensor's strides, which a later view may count on.
                return (
                    torch.empty_like(result).copy_(_ADAPTER.tensor(fed[node.name]))
                    if node.name in fed
                    else result
                )

        placeholders = self._program.graph.find_nodes(op="placeholder")
        with torch.no_grad():
            Watcher(self._program.graph_module).run(
                *(given[node.name] for node in placeholders), enable_io_processing=False
            )
        return {name: array for name, array in found.items() if is_real(array)}

    def _arguments(self, arrays: Arrays) -> dict[str, Any]:
        return self._given | {name: _ADAPTER.tensor(array) for name, array in arrays.items()}


def _input(program: torch.export.ExportedProgram, name: str, example: torch.Tensor) -> Input:
    sizes: dict[int, Any] = dict(enumerate(example.shape))
    free = {axis: sizes[axis].node.expr for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
    free = {axis: symbol for axis, symbol in free.items() if not symbol.is_number}
    ranges = {axis: program.range_constraints.get(symbol) for axis, symbol in free.items()}
    return Input(
        name,
        _ADAPTER.array(torch.zeros((), dtype=example.dtype)).dtype,
        tuple(None if axis in free else int(size) for axis, size in sizes.items()),
        {axis: int(span.upper) for axis, span in ranges.items() if span and span.upper.is_Integer},
    )


def _output_names(structure: pytree.TreeSpec) -> list[str]:
    """A field's name, or else "output" and a number."""
    keys = structure.context if isinstance(structure.context, list) else []
    if len(keys) == structure.num_leaves and all(isinstance(key, str) for key in keys):
        return keys
    return [f"output.{index}" for index in range(structure.num_leaves)]


def _needs_only_shapes(node: torch.fx.Node) -> bool:
    return any(word in getattr(node.target, "__name__", "") for word in _SHAPE_ONLY)
