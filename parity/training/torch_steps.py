"""PyTorch's own optimisers and autocast, and our LAMB."""

import torch

from bert_parity.encoders.pytorch import Lamb
from bert_parity.parity.runners.module_runner import ModuleRunner
from bert_parity.parity.training import task
from bert_parity.parity.training.stepping import Trained, Trainer
from bert_parity.parity.training.task import Recipe


def trainer(model: ModuleRunner, trained: list[Trained], recipe: Recipe, dtype: str) -> Trainer:
    optimizer: torch.optim.Optimizer
    parameters = [each.tensor for each in trained]
    if recipe.optimizer == "lamb":
        groups = [
            {"params": [tensor], "weight_decay": task.WEIGHT_DECAY * task.decays_under_lamb(canonical)}
            for tensor, canonical in trained
        ]
        optimizer = Lamb(
            groups, recipe.learning_rate, task.BETAS, task.EPSILON, max_grad_norm=task.MAX_GRADIENT_NORM
        )
    elif recipe.optimizer == "adamw":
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
