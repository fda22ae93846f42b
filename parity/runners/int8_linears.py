"""A PyTorch model with int8 linear layers, from `torch.ao`'s `quantize_dynamic` or torchao's `quantize_`."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.ao.nn import quantized
from torch.overrides import TorchFunctionMode

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.precision import Quantisation
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.runners.module_runner import ModuleRunner
from bert_parity.parity.runners.shipped.stored import before_rounding

_REDUCED_RANGE = ("fbgemm", "x86", "onednn")  # These engines give activations 7 bits.
_COVERED = (
    "Linear layers from quantize_dynamic with qint8, and torchao's dynamic and weight-only int8, are covered"
)


class Int8Linear(nn.Module):
    """Stands in for a quantised layer, and calls it. Unless it `rounds`, the product is of `weight` instead.

    So whatever else the layer does, in a hook or in a subclass, is still done.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._held, self.rounds = [layer], False  # In a list, so that it is no submodule.
        self._is_packed = isinstance(layer, quantized.dynamic.Linear)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        bias = layer.bias() if self._is_packed else layer.bias
        self.weight = nn.Parameter(torch.from_numpy(self.stored()[0]))
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone())

    @property
    def layer(self) -> Any:
        return self._held[0]

    @property
    def scheme(self) -> Quantisation:
        if self._is_packed:
            return Quantisation(
                "dynamic int8", 128 if torch.backends.quantized.engine in _REDUCED_RANGE else 256
            )
        if (how := self.layer.weight.act_quant_kwargs) is None:
            return Quantisation("int8 weights")
        levels = 128 if getattr(how, "reduce_range", False) else 256
        per_row = type(how.granularity).__name__ == "PerRow"
        return Quantisation("dynamic int8", levels, how.mapping_type.name == "SYMMETRIC", per_row)

    def stored(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that its integers stand for, and the step between two of them."""
        weight = self.layer.weight() if self._is_packed else self.layer.weight.detach()
        if not self._is_packed:
            steps = weight.scale
        elif weight.qscheme() == torch.per_tensor_affine:
            steps = torch.tensor(weight.q_scale())
        else:
            steps = weight.q_per_channel_scales()[:, None]
        values = weight.dequantize().float().cpu().numpy()
        return values, np.broadcast_to(steps.float().cpu().numpy(), values.shape)

    def quantise_again(self) -> None:
        """Store `weight` and `bias` in the layer, in the scheme that it has."""
        if not self._is_packed:
            raise InputError(
                "Its int8 weights cannot be replaced. Give the --checkpoint that they came from."
            )
        weight, per_tensor = self.weight.detach(), self.layer.weight().qscheme() == torch.per_tensor_affine
        steps = (weight.abs().amax(dim=1) / 127).clamp(min=torch.finfo(weight.dtype).eps)
        zeros = torch.zeros(len(steps), dtype=torch.long)
        self.layer.set_weight_bias(
            torch.quantize_per_tensor(weight, float(steps.max()), 0, torch.qint8)
            if per_tensor
            else torch.quantize_per_channel(weight, steps, zeros, 0, torch.qint8),
            None if self.bias is None else self.bias.detach().clone(),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with contextlib.nullcontext() if self.rounds else _Unrounded(self):
            return self.layer(x.detach())


class _Unrounded(TorchFunctionMode):
    def __init__(self, linear: Int8Linear) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("linear", "linear_dynamic"):
            return nn.functional.linear(args[0], self._linear.weight, self._linear.bias)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def stand_ins(model: nn.Module) -> Iterator[bool]:
    """Replace the model's int8 layers while the block lasts, and say whether it has any."""
    linears = {path: Int8Linear(module) for path, module in model.named_modules() if _is_int8(path, module)}
    try:
        for path, linear in linears.items():
            model.set_submodule(path, linear)
        yield bool(linears)
    finally:
        for path, linear in linears.items():
            model.set_submodule(path, linear.layer)


def _is_int8(path: str, module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    if isinstance(module, quantized.dynamic.Linear):
        covered = module.weight().dtype == torch.qint8
    elif type(weight).__module__.startswith("torchao"):
        is_dynamic = (
            getattr(weight, "act_quant_scale", None) is getattr(weight, "act_pre_scale", None) is None
        )
        covered = type(weight).__name__ == "Int8Tensor" and isinstance(module, nn.Linear) and is_dynamic
    elif isinstance(module, quantized.Linear | quantized.Embedding | quantized.Quantize):
        covered = False
    else:
        return False
    if not covered:
        raise InputError(f"The quantisation of its module {path} cannot be judged. {_COVERED}.")
    return True


class Int8Runner(ModuleRunner):
    """Runs forward only, and without the rounding except under `rounding`."""

    has_gradients = False

    @cached_property
    def _linears(self) -> dict[str, Int8Linear]:
        return {path: module for path, module in self._modules.items() if isinstance(module, Int8Linear)}

    def load(self, remember_initial: bool = False) -> None:
        """A model that was quantised from the fixture's weights keeps its own: they are what is checked."""
        self.quantisation = next(iter(self._linears.values())).scheme
        own = {name: self.get_parameter(name) for name in self.parameters}
        super().load(remember_initial)
        held = {f"{path}.weight": linear.stored() for path, linear in self._linears.items()}
        with self._holding(self._fixture):
            wanted = {name: self.get_parameter(name) for name in held}
        values, steps = ({name: pair[index] for name, pair in held.items()} for index in range(2))
        restored, found = before_rounding(values, steps, wanted)
        if self._job.settings.keep_weights or 2 * len(found) > len(wanted):
            for name, array in (own | restored).items():
                self.set_parameter(name, array)
        else:
            for linear in self._linears.values():
                linear.quantise_again()
        stored = {f"{path}.weight": linear.stored()[0] for path, linear in self._linears.items()}
        self.rounded_weights = {
            Key.of_parameter(name, FORWARD, self._depth): array
            for binding in self.names.bindings
            if binding.name in stored
            for name, array in binding.split(stored[binding.name]).items()
        }

    @contextlib.contextmanager
    def rounding(self) -> Iterator[None]:
        try:
            for linear in self._linears.values():
                linear.rounds = True
            with self.framework.fast_paths_disabled():  # They would read `weight`.
                yield
        finally:
            for linear in self._linears.values():
                linear.rounds = False
