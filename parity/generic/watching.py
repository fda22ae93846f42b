"""Recording what goes into and comes out of every call of every module, forward and backward."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from bert_parity.parity.core.tensors import BACKWARD, FORWARD, NO_LAYER, Key
from bert_parity.parity.generic.subject import INPUT, OUTPUT, leaves
from bert_parity.parity.runners.framework import Framework, Module, Tensor
from bert_parity.parity.runners.interception import intercepted


@dataclass(eq=False)
class ModuleCall:
    """
    Attributes:
        number: How often this module had been called before.
        start, end: On a clock that ticks whenever a call begins or returns.
        inputs, outputs: How many tensors it took and returned.
    """

    path: str
    number: int
    start: int
    end: int = 0
    inputs: int = 0
    outputs: int = 0

    def keys(self, direction: str, side: str) -> list[Key]:
        size = self.inputs if side == INPUT else self.outputs
        name = f"{self.path.replace('/', '|')}#{self.number} {side}"
        return [Key(NO_LAYER, direction, f"{name} {index}") for index in range(size)]

    def holds(self, other: "ModuleCall") -> bool:
        return self.start < other.start < self.end


class Watcher:
    """Hands each tensor to `put`. With `gradients`, it gives each module copies of its tensors.

    A tensor's gradient sums over all that use it, so only a copy shows what one module sends back.
    That changes the run, which therefore serves to place a fault and never to pass a model.
    """

    def __init__(
        self,
        framework: Framework,
        model: Module,
        put: Callable[[Key, np.ndarray], None] | None = None,
        gradients: bool = False,
    ) -> None:
        self._framework, self._model, self._put, self._gradients = framework, model, put, gradients
        self.calls: list[ModuleCall] = []  # In the order in which they began.
        self._clock, self._numbers = count(), Counter[str]()
        self._awaited: dict[Key, tuple[int, ...]] = {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        seen: set[int] = set()
        compiled: list[str] = []
        with contextlib.ExitStack() as stack:
            for path, module in self._framework.modules(self._model):
                if id(module) not in seen and not path.startswith(tuple(compiled)):
                    seen.add(id(module))
                    stack.enter_context(intercepted(self._framework, module, partial(self._around, path)))
                if self._framework.is_compiled(module):
                    compiled.append(f"{path}.".lstrip("."))
            yield

    def finish(self) -> None:
        """After the backward pass: a gradient that never came is zero."""
        for key, shape in list(self._awaited.items()):
            self._arrived(key, np.zeros(shape, np.float32))

    def _around(
        self, path: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        call = ModuleCall(path, self._numbers[path], next(self._clock))
        self._numbers[path] += 1
        self.calls.append(call)
        args, kwargs = self._passing((args, kwargs), call, INPUT)
        result = self._passing(forward(*args, **kwargs), call, OUTPUT)
        call.end = next(self._clock)
        return result

    def _passing(self, value: Any, call: ModuleCall, side: str) -> Any:
        tensors = list({id(item): item for _, item in leaves(value, self._framework.is_tensor)}.values())
        setattr(call, f"{side}s", len(tensors))
        if self._put is None:
            return value
        copies = {}
        for tensor, key in zip(tensors, call.keys(FORWARD, side), strict=True):
            self._put(key, self._framework.array(tensor))
            if self._gradients and self._framework.is_differentiable(tensor):
                copies[id(tensor)] = self._tapped(tensor, key._replace(direction=BACKWARD))
        return _replaced(value, copies) if copies else value

    def _tapped(self, tensor: Tensor, key: Key) -> Tensor:
        tap = self._framework.copied(tensor)
        if not self._framework.is_differentiable(tap):  # Gradients are switched off here.
            return tensor
        self._awaited[key] = tuple(tensor.shape)
        tap.register_hook(
            lambda found: None if found is None else self._arrived(key, self._framework.array(found))
        )
        return self._framework.copied(tap)  # A hook that the model adds then acts before ours.

    def _arrived(self, key: Key, gradient: np.ndarray) -> None:
        assert self._put is not None
        self._awaited.pop(key, None)
        self._put(key, gradient)


def _replaced(value: Any, copies: dict[int, Tensor]) -> Any:
    """With the copies in place of their tensors. A container that can be changed stays the same object."""
    if isinstance(value, tuple):
        items = [_replaced(item, copies) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = _replaced(item, copies)
    elif hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        _replaced(getattr(value, "__dict__", None), copies)
    return copies.get(id(value), value)
