"""The allow-list: which classes, functions, hooks and modes are known to do what the fused kernels do.

An "obstacle" is a clause that says what is not on the list, for a notice to quote.
"""

from __future__ import annotations

import functools
import inspect
from types import BuiltinFunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.modules import module as module_globals
from transformers import activations

from bert_parity.encoders.pytorch.huggingface.families import FAMILIES, Family
from bert_parity.encoders.pytorch.huggingface.snapshot import HOOK_TABLES, Reader

_TORCH_CLASSES = (
    *(nn.Linear, nn.LayerNorm, nn.Dropout, nn.Embedding, nn.ModuleList, nn.Identity),
    *(nn.Tanh, nn.GELU, nn.ReLU, nn.SiLU, nn.CrossEntropyLoss),
)
_ACTIVATION_CLASSES = (
    *("GELUActivation", "GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"),
    "SiLUActivation",
)
_OUTER_CLASSES = (
    *("Embeddings", "Pooler", "AlbertLayerGroup", "ClassificationHead", "LMHead", "MLMHead", "SOPHead"),
    *("OnlyMLMHead", "PreTrainingHeads", "PredictionHead", "LMPredictionHead", "PredictionHeadTransform"),
    *("DiscriminatorPredictions", "GeneratorPredictions"),
)

ROLES: dict[type, str] = {
    **{cls: cls.__name__ for cls in _TORCH_CLASSES},
    **{cls: name for name in _ACTIVATION_CLASSES if (cls := getattr(activations, name, None))},
    **{
        cls: role
        for family in FAMILIES
        for role in (*_OUTER_CLASSES, *family.layer.containers.values(), *family.stack_parts.values())
        if (cls := family.stock_class(role))
    },
}
"""The known classes. Our own fused classes add themselves."""

# The methods that stock's forward pass goes through.
_METHODS = (
    *("forward", "__call__", "feed_forward_chunk", "_create_attention_masks"),
    *("_gelu_python", "_gelu_tanh_python", "create_position_ids_from_input_ids"),
    *("ff_chunk", "compute_position_bias", "relative_position_bucket"),
)
_FUNCTIONS = (
    *("linear", "layer_norm", "dropout", "embedding", "softmax", "scaled_dot_product_attention"),
    *("gelu", "relu", "silu"),
)
_OURS = "bert_parity"

# FSDP's hooks gather parameters, whatever the rows are. Those of `transformers` collect its outputs.
_SHARDING_HOOKS = ("torch.distributed.fsdp.", "torch.distributed._composable.")
_CAPTURING_HOOKS = "transformers.utils.output_capturing"
_TRACKING_HOOK = "PreTrainedModel.enable_input_require_grads."


def _package(name: str) -> str:
    return name.partition(".")[0]


def _defined_in(function: Any) -> str:
    return _package(getattr(function, "__globals__", {}).get("__name__", ""))


@torch.compiler.assume_constant_result
def is_original(function: Any, package: str, qualified_name: str | None) -> bool:
    """Whether the package defined this function under this name, and nobody else has wrapped it."""
    if isinstance(function, BuiltinFunctionType):
        return package == "torch" and function.__name__ == qualified_name
    if (qualified_name or "").endswith("RotaryEmbedding.forward") and _defined_in(function) == "torch":
        function = getattr(function, "__wrapped__", None)  # some releases compute the angles under `no_grad`
    while True:
        home = _defined_in(function)
        if home == "kernels" and hasattr(function, "__wrapped__"):  # `transformers` has it wrap attentions
            home = "transformers"
        if home not in (package, _OURS):
            return False
        if not hasattr(function, "__wrapped__"):
            return home == _OURS or qualified_name in (None, function.__code__.co_qualname)
        if home == "torch":  # its decorators, such as `no_grad`, change what a function does
            return False
        function = function.__wrapped__


def unsharded_class(cls: type) -> type:
    """`fully_shard` gives a module a subclass that adds no computation."""
    bases = cls.__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else cls


@torch.compiler.assume_constant_result
def role_of(cls: type) -> str | None:
    return ROLES.get(unsharded_class(cls))


@torch.compiler.assume_constant_result
def patched_method(cls: type) -> str | None:
    """The name of a method of the class, or of a parent, that is not its library's own."""
    for definer in unsharded_class(cls).__mro__:
        package = _package(vars(definer).get("stock_class", definer).__module__)
        for name in _METHODS:
            if name in vars(definer):
                aliased = name == "__call__" or definer is nn.Module
                qualified_name = f"{definer.__name__}.{name}"
                if package not in ("torch", "transformers", "peft", _OURS) or not is_original(
                    getattr(definer, name), package, None if aliased else qualified_name
                ):
                    return qualified_name
    return None


@torch.compiler.assume_constant_result
def _patched_function() -> str | None:
    return next(
        (name for name in _FUNCTIONS if not is_original(getattr(functional, name), "torch", name)), None
    )


def functional_obstacle(reader: Reader) -> str | None:
    reader.depend_on_code(functional, _FUNCTIONS)
    name = _patched_function()
    return name and f"runs a replaced torch.nn.functional.{name}"


@torch.compiler.assume_constant_result
def _patched_in_modeling(package: str) -> str | None:
    family = next(each for each in FAMILIES if each.package == package)
    for name in family.functions:
        function: Any = getattr(family.modeling, name, None)
        if isinstance(function, nn.Module) and _defined_in(function.forward) == "kernels":  # it wraps them
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        if hasattr(family.modeling, name) and not is_original(function, "transformers", name):
            return name
    return None


def modeling_obstacle(reader: Reader, family: Family) -> str | None:
    reader.depend_on_code(family.modeling, ("eager_attention_forward", *family.functions))
    name = _patched_in_modeling(family.package)
    return name and f"runs a replaced {name}"


def _is_own_forward(method: Any, module: nn.Module) -> bool:
    return (
        isinstance(method, MethodType)
        and method.__self__ is module
        and method.__func__ is type(module).forward
    )


def device_hook(reader: Reader, module: nn.Module) -> Any:
    """The hook by which `accelerate` moves the module's inputs, if nothing else wraps its `forward`."""
    if "_hf_hook" not in vars(module):
        return None
    hook, forward = reader.value(module, "_hf_hook"), reader.value(module, "forward")
    if (
        (type(hook).__module__, type(hook).__name__) == ("accelerate.hooks", "AlignDevicesHook")
        and isinstance(forward, functools.partial)
        and forward.func.__module__ == "accelerate.hooks"
        and _is_own_forward(reader.value(module, "_old_forward"), module)
    ):
        return hook
    return None


def on_one_device(reader: Reader, modules: list[nn.Module], offloaded: bool = False) -> bool:
    """Whether `accelerate`'s hooks move no rows between these, nor, unless `offloaded`, any weights."""
    hooks = [device_hook(reader, module) for module in modules]
    hooks = [hook for hook in hooks if hook is not None]
    return len({str(hook.execution_device) for hook in hooks}) <= 1 and (
        offloaded or not any(hook.offload for hook in hooks)
    )


def _judge_class(reader: Reader, cls: type) -> str | None:
    reader.depend_on_code(cls, _METHODS)
    if hasattr(cls, "stock_class"):
        reader.depend_on_code(cls.stock_class, _METHODS)
    patched = patched_method(cls)
    return patched and f"runs a replaced {patched}"


def class_obstacle(reader: Reader, cls: type) -> str | None:
    return reader.judge_class(cls, _judge_class)


def code_obstacle(reader: Reader, module: nn.Module) -> str | None:
    """What, in the class or on the instance, has replaced the code of a module of a known class."""
    if obstacle := class_obstacle(reader, type(module)):
        return obstacle
    attributes = vars(module)
    for name in _METHODS:
        if name in attributes and not (
            name == "forward"
            and (_is_own_forward(reader.value(module, name), module) or device_hook(reader, module))
        ):
            return f"has its own {name}"
    return None


def module_obstacle(reader: Reader, module: Any, role: str) -> str | None:
    """Why the module is not the stock one for this role, hooks aside."""
    if isinstance(module, nn.Module):
        reader.visit(module)
    if role_of(type(module)) != role:
        return f"is a {type(module).__module__}.{type(module).__name__}"
    return code_obstacle(reader, module)


def _home(hook: Any) -> str:
    return getattr(hook, "__module__", None) or ""


def is_sharded(module: nn.Module) -> bool:
    """Whether the module's parameters are whole only while it runs."""
    return any(_home(hook).startswith(_SHARDING_HOOKS) for hook in module._forward_pre_hooks.values())


def _tracks_gradient(hook: Any) -> bool:
    return (
        getattr(hook, "__qualname__", "").startswith(_TRACKING_HOOK)
        and _package(_home(hook)) == "transformers"
    )


def tracks_gradient(module: nn.Module) -> bool:
    """Whether `enable_input_require_grads` has hooked the module."""
    return any(map(_tracks_gradient, module._forward_hooks.values()))


def foreign_hooks(module: nn.Module, tables: tuple[str, ...] = HOOK_TABLES) -> list[Any]:
    return [
        hook
        for table in tables
        for hook in getattr(module, table).values()
        if _home(hook) != _CAPTURING_HOOKS
        and not _home(hook).startswith(_SHARDING_HOOKS)
        and not _tracks_gradient(hook)
    ]


def skipping_obstacle(reader: Reader, module: Any, role: str) -> str | None:
    """Why the kernels cannot do this module's work without calling it."""
    return module_obstacle(reader, module, role) or hook_obstacle(reader, module)


def hook_obstacle(reader: Reader, module: Any) -> str | None:
    if foreign_hooks(module) or is_sharded(module):
        return "has a hook"
    hook = device_hook(reader, module)
    return "is offloaded" if hook is not None and hook.offload else None


def mode_obstacle() -> str | None:
    """What this thread or process has switched on that acts on every module or operator."""
    if (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return "a global module hook is registered"
    if torch.compiler.is_compiling():
        return None
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "forward-mode differentiation or a torch.func transform is active"
    if torch._C._is_tracing():
        return "torch.jit is tracing"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active"
    if torch._C._is_torch_function_mode_enabled():
        for mode in torch.overrides._get_current_function_mode_stack():
            # `torch.set_default_device` is a mode. So are the harness's, which test the fused layers.
            if type(mode).__module__ != "torch.utils._device" and not getattr(mode, "spares_fused", False):
                return f"{type(mode).__name__} is active"
    return None


_PLAIN_TENSORS = frozenset({torch.Tensor, nn.Parameter})


def tensor_obstacle(tensors: list[Any]) -> str | None:
    """What among these is missing, or of a subclass, which may give operators another meaning."""
    if not torch.compiler.is_compiling() and _PLAIN_TENSORS.issuperset(map(type, tensors)):
        return None
    for tensor in tensors:
        if tensor is None:
            return "a weight or bias is None"
        if type(tensor) not in _PLAIN_TENSORS and not _stands_in(type(tensor)):
            return f"a tensor is a {type(tensor).__name__}"
    return None


def _stands_in(cls: type) -> bool:
    """`torch.export` traces with these in place of plain tensors."""
    return torch.compiler.is_compiling() and cls.__name__ in ("FakeTensor", "FunctionalTensor")
