"""Watching a model's layers and inner modules as it runs, and feeding each layer in place of the last."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np

from bert_parity.fixtures.model.architecture import Kind, Role
from bert_parity.fixtures.model.parameters import split_name
from bert_parity.fixtures.naming.parameter_map import ParameterMap
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, UNSEEN, Key
from bert_parity.parity.core.trace import PADDING
from bert_parity.parity.runners.framework import Framework, Module, Tensor
from bert_parity.parity.runners.interception import Around, intercepted
from bert_parity.parity.runners.rows import Arrangement, Arrangements
from bert_parity.parity.runners.run import Run


class Observer:
    """Records one run. What a module shows on its first call counts, but a layer's last output does."""

    def __init__(self, framework: Framework, run: Run, arrangements: Arrangements) -> None:
        self._framework, self._run, self._arrangements = framework, run, arrangements
        self._architecture = run.fixture.architecture
        self._watched: dict[Key, object] = {}
        self._empty_gradients: dict[Key, tuple[int, ...]] = {}
        self._going_back = self._inside_module = False
        self._calls: Counter[str] = Counter()  # Of shared modules, by role.
        self.uncertain: set[str] = set()
        self.outputs: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def attached(
        self, modules: Mapping[str, Module], parameters: Mapping[str, Tensor], names: ParameterMap
    ) -> Iterator[None]:
        wanted: list[tuple[str, Around]] = []
        layers = sorted(set(map(self._architecture.owner_of_layer, range(self._run.depth))))
        for layer, following in zip(layers, layers[1:] + layers[:1], strict=True):
            for role in self._architecture.at(layer).layer_roles:
                if (path := names.module_path(layer, role.name)) is not None:
                    stock = self._framework.is_stock(modules[path])
                    see = functools.partial(self._inner, role, stock)
                    wanted.append((path, functools.partial(self._in_turn, layer, role.name, see)))
            # Where layers are spread over several lists, their common parent is the whole stack.
            path = names.layer_path(layer)
            is_alone = self._run.depth == 1 or (len(layers) == 1 and bool(path))
            if is_alone or path != names.layer_path(following):
                wanted.append((path, functools.partial(self._in_turn, layer, "layer", self._layer)))
        owners = [id(modules[path]) for path, _ in wanted]
        compiled = tuple(
            f"{path}.".lstrip(".") for path, module in modules.items() if self._framework.is_compiled(module)
        )
        with contextlib.ExitStack() as stack:
            for path, around in wanted:
                # The calls of a module that has two roles cannot be told apart.
                if owners.count(id(modules[path])) == 1 and not path.startswith(compiled):
                    stack.enter_context(intercepted(self._framework, modules[path], around))
            if not compiled:
                stack.enter_context(self._functional_norms(parameters, names))
            yield

    def _in_turn(
        self,
        layer: int,
        role: str,
        see: Callable[..., Any],
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Where the layers share their modules, the nth call in a role is that of layer n."""
        if self._architecture.owners:
            layer = self._calls[role]
            self._calls[role] += not self._going_back
            if self._going_back or layer >= self._run.depth:
                return call(*args, **kwargs)
        return see(layer, call, args, kwargs)

    def _functional_norms(
        self, parameters: Mapping[str, Tensor], names: ParameterMap
    ) -> AbstractContextManager[Any]:
        """A port written as functions calls no module, but its norms can be known by their weights."""
        gains, places = {role.weight: role for role in self._architecture.layer_roles_of(Kind.NORM)}, {}
        for binding in names.bindings:
            layer, name = split_name(binding.canonical[0])
            if layer is not None and name in gains:
                places[id(parameters[binding.name])] = layer, gains[name]
        layer_norm = self._framework.functional.layer_norm

        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._framework.is_tracing() or self._inside_module or not args:
                return layer_norm(*args, **kwargs)
            place = next(
                (places[id(value)] for value in (*args, *kwargs.values()) if id(value) in places), None
            )
            if place is None:
                return layer_norm(*args, **kwargs)
            (layer, role), rest = place, args[1:]
            see = functools.partial(self._inner, role, False)
            return self._in_turn(
                layer, role.name, see, lambda x: layer_norm(x, *rest, **kwargs), args[:1], {}
            )

        return mock.patch.object(self._framework.functional, "layer_norm", watched)

    def end_forward(self) -> None:
        """Activation checkpointing calls modules again, which must not be taken for a second use."""
        self._going_back = True
        run, last = self._run, self._architecture.blocks[-1].output
        self._forget_uneven_calls()
        for layer in range(run.depth):
            if run.has(Key(layer, FORWARD, "output")):
                for key in (Key(layer, FORWARD, last), Key(layer, BACKWARD, last)):
                    run.discard(key)
                    self._watched[key] = None
            elif run.feeds is None:
                run.stand_in(Key(layer + 1, FORWARD, "input"), Key(layer, FORWARD, "output"))

    def _forget_uneven_calls(self) -> None:
        """Discard what a shared module showed, unless it was called exactly once for each layer."""
        for role, count in self._calls.items():
            ends = self._architecture.roles.get(role)
            names = (ends.reads, ends.writes) if ends else ("input", "output", PADDING)
            for layer in range(self._run.depth) if count != self._run.depth else ():
                for key in (
                    Key(layer, direction, name) for direction in (FORWARD, BACKWARD) for name in names
                ):
                    if not ends or key.name != "input":
                        self._run.discard(key)
                        self._watched[key] = None
                        self._empty_gradients.pop(key, None)
                if not ends:
                    self.outputs.pop(layer, None)

    def end_backward(self) -> None:
        """A layer's edge that no gradient reached has a gradient of zero."""
        for key, shape in self._empty_gradients.items():
            if not self._run.has(key) and key.layer in self._run.differentiated:
                self._run.put(key, self._run.given(np.zeros(shape, np.float32)))

    def fed(self, key: Key, like: Tensor) -> Tensor | None:
        """One of the feeds, shaped like a tensor of the model's, with the fixture's padding."""
        run, arrangement = self._run, self._arrangement(like, key.name)
        if run.feeds is None or key not in run.feeds.keys(CHAIN) or arrangement is None:
            return None
        fixture = run.fixture
        padded = run.given(
            fixture.hidden_states if key.direction == FORWARD else fixture.output_gradient
        ).copy()
        padded[fixture.mask == 1] = run.feeds.read(CHAIN, key)
        padded = padded.astype(self._framework.array(like).dtype, copy=False)  # It may compute in another.
        differentiable = run.backward and key.direction == FORWARD
        # A clone, because a layer may change its input in place.
        return self._framework.tensor(arrangement.spread(padded, tuple(like.shape)), differentiable).clone()

    def _layer(
        self, layer: int, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        slot = next((slot for slot, value in arguments.items() if self._is_hidden(value)), None)
        if slot is None:
            return call(*args, **kwargs)
        if layer == 0 and not self._run.has(Key(0, FORWARD, "input")) and not self._going_back:
            hidden = self._run.given(self._run.fixture.hidden_states)
            self._arrangements.learn(self._framework.array(arguments[slot]), hidden)
        fed = self.fed(Key(layer, FORWARD, "input"), arguments[slot])
        if fed is not None:
            arguments[slot] = fed
        self._see(layer, "input", arguments[slot])
        result = call(
            *(arguments[index] for index in range(len(args))), **{name: arguments[name] for name in kwargs}
        )
        output = next((item for item in _flattened(result) if self._is_hidden(item)), None)
        if output is not None:
            self._see(layer, "output", output)
            if fed is not None and not self._going_back:
                self.outputs[layer] = output
        return result

    def _inner(
        self,
        role: Role,
        stock: bool,
        layer: int,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        # A norm that takes the residual as a second argument never shows their sum.
        inputs = [value for value in (*args, *kwargs.values()) if self._framework.is_tensor(value)]
        # A block's input goes down the skip connection too, so it is recorded where it is made.
        blocks = self._architecture.at(layer).blocks
        if len(inputs) == 1 and role.reads != "input" and not any(role in block.inputs for block in blocks):
            self._see(layer, role.reads, inputs[0], stock)
        self._inside_module = True
        try:
            result = call(*args, **kwargs)
        finally:
            self._inside_module = False
        if role.writes not in UNSEEN and self._framework.is_tensor(result):
            self._see(layer, role.writes, result, stock)
        return result

    def _see(self, layer: int, name: str, tensor: Tensor, stock: bool = True) -> None:
        if (arrangement := self._arrangement(tensor, name)) is None:
            return
        value, gradient = Key(layer, FORWARD, name), Key(layer, BACKWARD, name)
        if self._going_back:
            if gradient not in self._watched:
                self._watch(gradient, tensor, arrangement)
            return
        if self._run.has(value) and name != "output":
            if name != "input":  # Each call gets only a part of the gradient.
                self._watched[gradient] = None
            return
        array = self._framework.array(tensor)
        self._run.put(value, arrangement.real(array))
        if name == "input" and (padding := arrangement.padding(array)) is not None:
            self._run.put(Key(layer, FORWARD, PADDING), padding)
        if name not in ("input", "output") and not (stock and self._arrangements.is_certain(array.shape)):
            self.uncertain.add(name)
        self._watch(gradient, tensor, arrangement)

    def _watch(self, key: Key, tensor: Tensor, arrangement: Arrangement) -> None:
        if not self._run.backward or not self._framework.is_differentiable(tensor):
            return
        self._watched[key] = token = object()
        if key.name in ("input", "output"):
            self._empty_gradients[key] = (int(arrangement.mask.sum()), tensor.shape[-1])
        # The hook may not hold `self`, which holds tensors: Python cannot collect a cycle through autograd.
        watched, run, framework = self._watched, self._run, self._framework

        def record(gradient: Tensor) -> None:
            if watched[key] is token and gradient is not None:
                run.put(key, arrangement.real(framework.array(gradient)))

        tensor.register_hook(record)

    def _is_hidden(self, value: Any) -> bool:
        hidden_size = self._run.fixture.config.hidden_size
        return (
            self._framework.is_tensor(value) and len(value.shape) in (2, 3) and value.shape[-1] == hidden_size
        )

    def _arrangement(self, tensor: Tensor, name: str) -> Arrangement | None:
        shape, width = tuple(tensor.shape), self._architecture.width(name, self._run.fixture.config)
        return self._arrangements.of(shape) if shape[-1:] == (width,) else None


def _flattened(result: Any) -> list[Any]:
    if isinstance(result, Mapping):
        return list(result.values())
    return list(result) if isinstance(result, tuple | list) else [result]
