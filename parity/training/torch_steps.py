"""PyTorch's own optimisers and autocast."""

import torch

from bert_parity.parity.runners.module_runner import ModuleRunner
from bert_parity.parity.training import task
from bert_parity.parity.training.stepping import Trainer
from bert_parity.parity.training.task import Recipe


def trainer(model: ModuleRunner, parameters: list[torch.Tensor], recipe: Recipe, dtype: str) -> Trainer:
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "adamw":
        optimizer = torch.optim.AdamW(
            parameters, recipe.learning_rate, task.BETAS, task.EPSILON, task.WEIGHT_DECAY
        )
    else:
        optimizer = torch.optim.SGD(parameters, recipe.learning_rate, task.MOMENTUM)

    def autocast() -> torch.autocast:
        return torch.autocast(parameters[0].device.type, getattr(torch, dtype), enabled=dtype != "float32")

    def update(loss: torch.Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(autocast, update)
