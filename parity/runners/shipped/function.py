"""A plain callable over NumPy arrays: the way in for JAX, TensorRT or a C++ binding."""

from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter, signature
from typing import Any

import numpy as np

from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners.shipped.program import Arrays, Input, Program

# For a callable that does not name its arguments, as bindings seldom do.
_BY_POSITION = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("arg0", "attention_mask")]
_BY_KEYWORD = [
    Parameter(name, Parameter.KEYWORD_ONLY) for name in ("input_ids", "attention_mask", "token_type_ids")
]


class Function(Program):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._parameters = function, _parameters(function)
        self.inputs = [Input(item.name, optional=item.default is not item.empty) for item in self._parameters]

    def run(self, arrays: Arrays) -> dict[str, np.ndarray]:
        given = [item for item in self._parameters if item.name in arrays]
        args = [arrays[item.name] for item in given if item.kind is item.POSITIONAL_ONLY]
        kwargs = {item.name: arrays[item.name] for item in given if item.kind is not item.POSITIONAL_ONLY}
        return dict(_arrays("output", self._function(*args, **kwargs)))

    def describe(self, header: Header) -> None:
        header.backend = "its own runtime"


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        parameters = list(signature(function).parameters.values())
    except (TypeError, ValueError):
        return _BY_POSITION
    named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    if named or not parameters:
        return named
    return _BY_POSITION if parameters[0].kind is Parameter.VAR_POSITIONAL else _BY_KEYWORD


def _arrays(name: str, result: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Under their fields' names, or else numbered. They are copies, since the callable may reuse memory."""
    if hasattr(result, "__array__"):
        yield name, np.asarray(result).copy()
    elif isinstance(result, list | tuple) and not hasattr(result, "_asdict"):
        for index, item in enumerate(result):
            yield from _arrays(f"{name}.{index}", item)
    else:
        fields = result._asdict() if hasattr(result, "_asdict") else getattr(result, "__dict__", {})
        for key, item in (result if isinstance(result, Mapping) else fields).items():
            yield from _arrays(str(key), item)
