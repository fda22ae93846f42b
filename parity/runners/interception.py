"""Routing a module's calls through a function of ours.

The frameworks' hooks would miss a direct call of `forward`, and sit among the user's own hooks, whose effects
belong to the module. A subclass sees both kinds of call, from outside.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from bert_parity.parity.runners.framework import Framework, Module

# Called with the module's own call, and its arguments.
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

# By a module's id and its class before. A route is taken out while a call is inside it.
_routes: dict[tuple[int, type], Around] = {}


@contextlib.contextmanager
def intercepted(framework: Framework, module: Module, around: Around) -> Iterator[None]:
    original: Any = type(module)
    methods = {name: getattr(original, name, None) for name in ("__call__", "forward")}
    object.__setattr__(module, "__class__", _routed_class(original, framework.is_tracing, **methods))
    _routes[id(module), original] = around
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", original)
        del _routes[id(module), original]


# A compiler starts anew for each class that it meets, so all layers and runs share one.
@functools.lru_cache(maxsize=256)
def _routed_class(original: type, is_tracing: Callable[[], bool], **methods: Any) -> type:
    def routed(method: Any) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_tracing():  # PyTorch 2.11's compiler cannot follow `__get__`.
                return method(self, *args, **kwargs)
            bound = method.__get__(self, original)  # A compiled `forward` is more than a function.
            if (around := _routes.pop((id(self), original), None)) is None:
                return bound(*args, **kwargs)
            try:
                return around(bound, args, kwargs)
            finally:
                _routes[id(self), original] = around

        return call

    members = {name: routed(method) for name, method in methods.items() if callable(method)}
    return type(original.__name__, (original,), members)
