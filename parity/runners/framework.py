"""What the harness needs of a framework. To add one, write its `Adapter` and add a row to `_FRAMEWORKS`."""

import contextlib
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import first_line
from bert_parity.kernels.backends import backend_name, cuda_problem, use_backend
from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners.spec import CannotRun, Job

_FRAMEWORKS = {"torch": ("PyTorch", "pytorch"), "paddle": ("Paddle", "paddlepaddle")}
FRAMEWORKS = tuple(_FRAMEWORKS)

Module = Any
Tensor = Any
# Given each dropout mask as it is drawn, in the form that `dropout_trial` has; or None if it cannot be read.
MaskSeen = Callable[[np.ndarray | None], None]


class Framework(ABC):
    """One framework on one device. Arrays cross as NumPy, so that the framework converts nothing."""

    name: str
    module_type: type
    stock_prefix: str  # Of the Python modules that define the framework's own layers.
    functional: ModuleType

    def __init__(self, device: str) -> None:
        """`device` is "cpu", or else the GPU is used if this build has one."""
        self.on_gpu = device != "cpu" and self.has_gpu()

    @abstractmethod
    def has_gpu(self) -> bool: ...

    @abstractmethod
    def describe(self) -> tuple[str, str, bool]:
        """The version, the device's name, and whether float32 products may use TF32."""

    @abstractmethod
    def prepared(self, seed: int) -> AbstractContextManager[None]:
        """Seed the generators and choose the device, and put both back afterwards."""

    @abstractmethod
    def require_own_kernels(self, dtype: str) -> None:
        """Raise `CannotRun` unless the framework's own operations work here in `dtype`."""

    @abstractmethod
    def convert(self, model: Module, dtype: str) -> None: ...

    @abstractmethod
    def children(self, module: Module) -> dict[str, Module]: ...

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def tensor(self, array: np.ndarray, differentiable: bool = False) -> Tensor: ...

    @abstractmethod
    def array(self, tensor: Tensor) -> np.ndarray:
        """A copy on the host, in the tensor's own dtype."""

    @abstractmethod
    def permuted(self, tensor: Tensor, axes: list[int]) -> Tensor:
        """A view with its axes in this order."""

    def expanded(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Repeated along its axes of size 1, as a view if the framework has such views."""
        return tensor.expand(list(shape))

    @abstractmethod
    def assign(self, parameter: Tensor, array: np.ndarray) -> None: ...

    @abstractmethod
    def is_differentiable(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def copied(self, tensor: Tensor) -> Tensor:
        """A copy through which gradients flow back."""

    @abstractmethod
    def buffers(self, module: Module) -> Iterator[tuple[str, Tensor, bool]]:
        """A module's own buffers: the name, the tensor, and whether a checkpoint would hold it."""

    @abstractmethod
    def stores_transposed(self, module: Module) -> bool | None:
        """Whether its matrices are [in, out], and not [out, in] or a row for each id. None if unknown."""

    @abstractmethod
    def is_recurrent(self, module: Module) -> bool:
        """Whether it is one of the framework's RNNs, which may have gradients only in training mode."""

    @abstractmethod
    def table_rows(self, module: Module) -> int | None:
        """How many ids it can look up, if it is an embedding."""

    @abstractmethod
    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def gradient(self, parameter: Tensor) -> np.ndarray | None:
        """Dense, even if it is held as an embedding table's few rows; None if none reached it."""

    @abstractmethod
    def clear_gradient(self, parameter: Tensor) -> None: ...

    @abstractmethod
    def running(self, gradients: bool) -> AbstractContextManager[Any]:
        """For a model's calls: with gradients or without, and as compiled wherever it is."""

    @abstractmethod
    def dropout_disabled(self, spares_fused: bool = False) -> AbstractContextManager[Any]:
        """Make the framework's dropout do nothing, whatever mode its caller asks for.

        With `spares_fused`, our fused layers still run, and with the rates that they have.
        """

    @abstractmethod
    def dropout_watched(self, seen: MaskSeen) -> AbstractContextManager[Any]:
        """Report the masks of the framework's dropout, and change nothing."""

    @abstractmethod
    def stock_call(self, model: Module) -> tuple[str, Callable[[Tensor, Tensor], Any]] | None:
        """For the framework's own encoder: its mask convention, and how to call it on [B, S, H]."""

    @staticmethod
    def is_tracing() -> bool:
        """Whether a compiler is following the Python code. It must see the model alone, not our watching."""
        return False

    def is_compiled(self, module: Module) -> bool:
        """Whether a compiler that gives no such sign takes this module. Nothing inside it is watched."""
        return False

    def fast_paths_disabled(self) -> AbstractContextManager[Any]:
        """Keep the framework's own layers off any path that they take only for inference."""
        return contextlib.nullcontext()

    def kept_in_float64(self) -> AbstractContextManager[Any]:
        """Keep a float64 model in float64 where its code asks for float32, if the framework can."""
        return contextlib.nullcontext()

    def fill_in(self, header: Header, backend: str) -> None:
        version, header.device, header.tf32 = self.describe()
        header.framework, header.backend, header.versions[self.name] = self.name, backend, version

    def modules(self, module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
        """Every module, under every path that leads to it."""
        yield path, module
        for name, child in self.children(module).items():
            if child is not None and path.count(".") < 32:  # A child may refer back to its parent.
                yield from self.modules(child, f"{path}.{name}".lstrip("."))

    def parameters(self, model: Module) -> dict[str, Tensor]:
        return {
            f"{path}.{name}".lstrip("."): parameter
            for path, module in self.modules(model)
            for name, parameter in module._parameters.items()
            if parameter is not None
        }

    def stray_tensors(self, module: Module) -> list[Tensor]:
        """Tensors that a module keeps apart from its parameters: buffers, attributes, hidden copies."""
        visited = {id(parameter) for parameter in self.parameters(module).values()}

        def inside(value: object) -> Iterator[Tensor]:
            if id(value) in visited:
                return
            visited.add(id(value))
            if self.is_tensor(value):
                yield value
            elif isinstance(value, self.module_type | dict | list | tuple):
                members: Any = vars(value) if isinstance(value, self.module_type) else value
                for member in members.values() if isinstance(members, dict) else members:
                    yield from inside(member)

        return list(inside(module))

    def is_stock(self, module: Module) -> bool:
        return forward_owner(module).__module__.startswith(self.stock_prefix)


def keeps_its_dtype(buffer: str, dtype: str) -> bool:
    """Rotary frequencies stay in float32 in a half-precision model, as `from_pretrained` leaves them."""
    return "freq" in buffer.rpartition(".")[2] and dtype != "float64"


def confirmed_mask(keep: np.ndarray, non_zero: np.ndarray) -> np.ndarray | None:
    """A mask that was drawn for a tensor of ones, unless the real result has a value where it drops one."""
    return None if (non_zero & ~keep).any() else keep


def forward_owner(module: Module) -> type:
    """The class whose `forward` a module runs."""
    if "forward" in vars(module):
        return object
    return next((cls for cls in type(module).__mro__ if "forward" in vars(cls)), object)


def framework_module(name: str) -> ModuleType:
    """Our module for a framework, which imports the framework."""
    title, adapter = _FRAMEWORKS[name]
    try:
        importlib.import_module(name)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise CannotRun(f"{title} is not installed") from error
        raise CannotRun(f"{title} cannot be imported ({first_line(error)})") from error
    return importlib.import_module(f"{__package__}.{adapter}")


def imported_frameworks() -> list[str]:
    return [name for name in _FRAMEWORKS if sys.modules.get(name)]


@contextlib.contextmanager
def serving(framework: Framework, fused: bool, job: Job) -> Iterator[str]:
    """The name of the back end that serves a model inside the block."""
    device = job.settings.device
    if not fused:
        if device == "cuda" and not framework.on_gpu:
            raise CannotRun(f"this build of {framework.name} cannot use a GPU here; give --device cpu")
        framework.require_own_kernels(job.compute_dtype)
        yield "cuda" if framework.on_gpu else "cpu"
        return
    if job.float64:
        raise CannotRun("the fused encoder has no float64, which a reference needs")
    if device == "cpu":
        yield backend_name(None)
        return
    if problem := cuda_problem():
        raise CannotRun(f"the CUDA kernels cannot run: {problem}")
    # A build of the framework that has no GPU is staged through the kernels.
    with contextlib.nullcontext() if backend_name(None) != "numpy" else use_backend("cuda"):
        yield backend_name(0 if framework.on_gpu else None)
