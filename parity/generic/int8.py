"""A PyTorch target with int8 linear layers. It keeps its weights and has no gradients, like a file."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np

from bert_parity.parity.generic.subject import ModuleSubject
from bert_parity.parity.runners.int8_linears import Int8Linear
from bert_parity.parity.runners.shipped.stored import before_rounding


class Int8Subject(ModuleSubject):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        modules = self.framework.modules(self.module)
        self._linears = {f"{path}.weight": item for path, item in modules if isinstance(item, Int8Linear)}
        self.quantisation = next(iter(self._linears.values())).scheme

    def convert(self) -> None:
        super().convert()
        for slot in (slot for slot in self.slots if slot.name in self._linears):
            slot.transposed = False

    def unround(self, parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        roundings: dict[str, np.ndarray] = {}
        for name in self._linears.keys() & parameters.keys():
            values, steps = self._linears[name].stored()
            restored, found = before_rounding({name: values}, {name: steps}, {name: parameters[name]})
            self.load(restored.items())
            roundings |= found
        return roundings

    @contextlib.contextmanager
    def rounding(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.framework.fast_paths_disabled())  # They would read `weight`.
            for linear in self._linears.values():
                stack.enter_context(mock.patch.object(linear, "rounds", True))
            yield
