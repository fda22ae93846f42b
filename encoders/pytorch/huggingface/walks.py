"""Quicker forms of the walks over all modules that `Trainer` makes several times a step.

Together PyTorch's own take longer than a fused model's forward and backward passes. These remember nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


class QuickWalks(nn.Module):
    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """PyTorch's order, from one generator and not from one for each level."""
        if torch.compiler.is_compiling():
            yield from super().named_modules(memo, prefix, remove_duplicate)
            return
        memo, usual = set() if memo is None else memo, (nn.Module.named_modules, QuickWalks.named_modules)
        pending: list[tuple[str, Iterator[tuple[str, Any]]]] = [("", iter([(prefix, self)]))]
        while pending:
            parent, children = pending[-1]
            for name, module in children:
                if module is None or module in memo:
                    continue
                path = f"{parent}.{name}" if parent else name
                if module is not self and type(module).named_modules not in usual:
                    yield from module.named_modules(memo, path, remove_duplicate)
                    continue
                if remove_duplicate:
                    memo.add(module)
                yield path, module
                if module._modules:
                    pending.append((path, iter(module._modules.items())))
                    break
            else:
                pending.pop()

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """PyTorch's, but it tells parameters apart by `id`, since a tensor's hash is a Python call."""
        if torch.compiler.is_compiling() or not (recurse and remove_duplicate):
            yield from super().named_parameters(prefix, recurse, remove_duplicate)
            return
        seen: dict[int, nn.Parameter] = {}
        for path, module in self.named_modules(prefix=prefix):
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen[id(parameter)] = parameter
                    yield f"{path}.{name}" if path else name, parameter

    def train(self, mode: bool = True) -> Any:
        """Nothing is set if all the modules are in that mode, and none has a `train` of its own."""
        usual, pending = nn.Module.train, list(self._modules.values())
        for module in pending:
            if module is not None:
                if module.training is not mode or type(module).train is not usual or "train" in vars(module):
                    return super().train(mode)
                pending += module._modules.values()
        self.training = mode
        return self
