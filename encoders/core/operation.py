"""The contract between framework-free code and a framework.

An `Operation` is a forward and a backward function over buffers. A `Bridge` makes it one autograd node of its
framework. Code written against these two runs in PyTorch (eager, compiled or captured) and in Paddle (dynamic
or static), so a new op is one subclass here and nothing on either side.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bert_parity.encoders.core.parameters import ParameterGroup
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import FLOAT_DTYPES, Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.float8 import FLOAT8
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.core.views import as_matrix

Tensor = Any
"""A tensor of whichever framework the bridge serves."""

Buffers = Sequence[Any]
"""Buffers, with None for an optional one that is absent."""

Wanted = Sequence[str | None]
"""For each input, the dtype of its gradient, or None if nobody needs that."""


class Layout(NamedTuple):
    """A tensor without its data. Sizes may be symbolic: do arithmetic on them, but never branch."""

    shape: tuple[Any, ...]
    dtype: str


class Part(NamedTuple):
    """A contiguous array at a byte offset in a block of memory."""

    offset: int
    shape: tuple[int, ...]
    dtype: str

    def within(self, block: Buffer) -> Buffer:
        return Buffer(block.pointer + self.offset, self.shape, self.dtype, block.owner, block.device)


class Parts(NamedTuple):
    """Many gradients in one allocation, with None for those that do not exist."""

    block: Buffer
    parts: Sequence[Part | None]


class Call(NamedTuple):
    """The circumstances of one forward or backward call."""

    ctx: Context
    key: int | Buffer | None = None
    """The dropout key. None turns dropout off."""
    save: bool = False
    """A backward pass may follow."""
    repeated: bool = False
    """This forward pass only rebuilds what backward needs, so it is not recorded."""

    def dropout(self, rate: float, site: int = 0, sequences: Sequences | None = None) -> Dropout | None:
        return Dropout(rate, self.key, site, sequences) if rate and self.key is not None else None


class Operation:
    """Subclass it as a frozen dataclass whose fields are numbers, strings, booleans, None or tuples of those.

    Inputs may have any strides and dtype. Outputs and gradients are new buffers that share no memory with an
    input or with each other, and may have been reshaped.
    """

    kinds: ClassVar[dict[str, type[Operation]]] = {}

    results: int = 1
    """How many outputs the caller gets. The rest are saved for backward."""
    differentiable: int = 1
    """How many of the results, counted from the first, take a gradient."""
    saves_results: ClassVar[bool] = False
    """Backward is given the results too, in front of the other outputs."""
    saves_inputs: ClassVar[tuple[int, ...] | None] = None
    """The inputs that backward reads, if not all. It is given None for the others."""
    parameters_from: ClassVar[int | None] = None
    """The inputs from here on are a model's parameters, too many to hand over one by one. Forward is not
    given them. Backward gets one `ParameterGroup` in their place, and returns one `Parts`."""
    unread_inputs: ClassVar[range] = range(0)
    """These are only there to get a gradient. Both passes are given None for them."""
    takes_absent_gradients: bool = False
    """Backward gets None, and not zeros, for a result that was not used, and may return None in turn."""

    def __init_subclass__(cls) -> None:
        Operation.kinds[cls.__name__] = cls

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        """The results and then, if `call.save`, what backward needs."""
        raise NotImplementedError

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        """Each input's gradient, in its wanted dtype. One that is not wanted may be anything."""
        raise NotImplementedError

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        """What `forward` would return for inputs of these layouts."""
        raise NotImplementedError

    def backward_from_inputs(
        self, call: Call, inputs: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        """`backward` where nothing could be saved."""
        outputs = self.forward(call._replace(save=True, repeated=True), inputs)
        return self.backward(call, inputs, self.outputs_to_save(outputs), d_results, wanted)

    def inputs_to_save(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.saves_inputs is None:
            return inputs
        return [tensor if index in self.saves_inputs else None for index, tensor in enumerate(inputs)]

    def outputs_to_save(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs if self.saves_results else outputs[self.results :]

    def to_save(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Backward's `inputs` followed by its `saved`."""
        return *self.inputs_to_save(inputs), *self.outputs_to_save(outputs)


class Bridge:
    """What framework-free code may ask of a framework."""

    def apply(self, operation: Operation, inputs: Sequence[Tensor], key: Any = None) -> Sequence[Tensor]:
        """The operation's results. The first input is never None, and decides the device."""
        raise NotImplementedError

    def join(self, groups: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        """Each group, concatenated along its first axis."""
        raise NotImplementedError

    def alias(self, tensor: Tensor) -> Tensor:
        """The same values, under a node of their own that adds up their gradients."""
        return tensor

    def parameter_group(self, tensors: Sequence[Tensor]) -> ParameterGroup | None:
        return None

    def wanted(self, tensors: Sequence[Tensor]) -> tuple[bool, ...]:
        """Whether each needs a gradient. Empty if none does."""
        raise NotImplementedError

    def counted_tokens(self, mask: Tensor | None) -> tuple[int, int] | None:
        """If the graph being built was told: at most how many tokens the mask keeps, and whether a sequence
        starts with padding."""
        return None

    def dtype(self, tensor: Tensor) -> str:
        raise NotImplementedError

    def read(self, tensor: Tensor) -> np.ndarray | None:
        """A copy on the host, which waits for the device; None while a graph is being built."""
        raise NotImplementedError

    def can_wait(self, like: Tensor) -> bool:
        """Whether an operation on this tensor may wait for the device, and size results by what it reads."""
        return False

    def compute_dtype(self, tensor: Tensor) -> str:
        """The dtype of automatic mixed precision where that is on, and otherwise the tensor's own."""
        return self.dtype(tensor)

    def dropout_key(self, like: Tensor, given: Any = None) -> Any:
        """The `key` for `apply`: the user's, or one drawn from the framework's generator."""
        raise NotImplementedError

    def check_mask_later(self, counts: Tensor) -> None:
        """Have the graph being built fail on an unclear float mask, if the framework can."""


def checked_key(key: Any) -> int:
    if isinstance(key, bool) or not isinstance(key, int | np.integer) or not 0 <= key < 2**63:
        raise ValueError(f"dropout_key is {key!r}; give an integer from 0 to 2**63 - 1")
    return int(key)


def checked_dtype(name: str, argument: str = "compute_dtype") -> str:
    choices = (*FLOAT_DTYPES, FLOAT8) if argument == "compute_dtype" else FLOAT_DTYPES
    if name not in choices:
        raise ValueError(f"{argument} is {name}; choose one of {', '.join(choices)}")
    return name


def checked_float(ctx: Context, name: str, buffer: Buffer) -> Buffer:
    if buffer.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} is {buffer.dtype}, expected one of {', '.join(FLOAT_DTYPES)}")
    if buffer.device != ctx.device:
        places = ["the host" if at is None else f"CUDA device {at}" for at in (buffer.device, ctx.device)]
        raise ValueError(f"{name} is on {places[0]}, but the input is on {places[1]}; move them together")
    return buffer


def as_float(ctx: Context, name: str, buffer: Buffer, dtype: str) -> Buffer:
    """A floating-point input in the compute dtype, contiguous. Usually that is the input itself."""
    return ops.convert(ctx, checked_float(ctx, name, buffer), dtype)


def as_rows(ctx: Context, name: str, buffer: Buffer, dtype: str) -> Buffer:
    """`as_float`, with all dimensions but the last merged."""
    if not buffer.shape:
        raise ValueError(f"{name} is a scalar, expected [..., features]")
    return as_matrix(as_float(ctx, name, buffer, dtype))


def gradient_for(ctx: Context, gradient: Buffer, shape: tuple[int, ...], dtype: str | None) -> Buffer | None:
    """Rows of a gradient in the shape and wanted dtype of their input."""
    return ops.convert(ctx, gradient, dtype).reshape(*shape) if dtype else None
