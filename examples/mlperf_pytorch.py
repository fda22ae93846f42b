"""The benchmark's model and optimiser in PyTorch: a `Learner` for mlperf_run.py."""

import argparse
import contextlib
from collections.abc import Sequence

import mlperf_recipe as recipe
import numpy as np
import pretraining
import torch
from mlperf_data import Batch
from torch import Tensor, distributed, nn

from bert_parity.encoders.pytorch import BertConfig, BertForPreTraining, Lamb
from bert_parity.fixtures import TrainingState


class Learner:
    def __init__(self, options: argparse.Namespace, device: torch.device, config: BertConfig) -> None:
        with device:
            self._model = self._replica = BertForPreTraining(config, compute_dtype=options.dtype)
        if distributed.is_initialized():
            self._replica = nn.parallel.DistributedDataParallel(self._model)
        self._device, self._parameters = device, dict(self._model.named_parameters())
        self.shapes = {name: tuple(parameter.shape) for name, parameter in self._parameters.items()}
        decaying, others = (
            [parameter for name, parameter in self._parameters.items() if recipe.decays(name) == side]
            for side in (True, False)
        )
        self._optimizer = Lamb(
            [{"params": decaying}, {"params": others, "weight_decay": 0.0}],
            betas=tuple(options.betas),
            eps=pretraining.EPSILON,
            weight_decay=options.weight_decay,
            max_grad_norm=pretraining.MAX_GRADIENT_NORM,
            loss_scale=recipe.LOSS_SCALE if options.dtype == "float16" else None,
        )
        self._first = decaying[0]  # Its state also holds the optimiser's counters.

    @torch.no_grad()
    def set_weights(self, weights: recipe.Arrays) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(torch.from_numpy(weights[name]))

    def backward(self, batch: Batch, dropout_key: int, is_last: bool) -> Tensor:
        self._model.train()
        with contextlib.nullcontext() if is_last or self._replica is self._model else self._replica.no_sync():
            loss, _, _ = self._replica(*batch, dropout_key=dropout_key)
            self._optimizer.backward(loss)
        return loss.detach()

    def update(self, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        self._optimizer.zero_grad()

    @torch.no_grad()
    def score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        _, accuracy, count = self._model.eval()(*batch)
        return accuracy, count

    def sum_over_ranks(self, values: Sequence[float]) -> list[float]:
        if not distributed.is_initialized():
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64, device=self._device)
        distributed.all_reduce(sums)
        return sums.tolist()

    def state(self) -> TrainingState:
        kept, parameters = self._optimizer.state, self._parameters.items()
        return TrainingState(
            {name: parameter.numpy(force=True) for name, parameter in parameters},
            *({name: kept[x][key].numpy(force=True) for name, x in parameters} for key in recipe.MOMENTS),
            {"optimizer": {key: float(kept[self._first][key]) for key in recipe.COUNTERS}},
        )

    def restore(self, state: TrainingState) -> None:
        def on_device(values: np.ndarray | float) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=self._device)

        self.set_weights(state.weights)
        for name, parameter in self._parameters.items():
            moments = map(on_device, (state.first_moments[name], state.second_moments[name]))
            self._optimizer.state[parameter] = dict(zip(recipe.MOMENTS, moments, strict=True))
        for key, value in state.progress["optimizer"].items():
            self._optimizer.state[self._first][key] = on_device(value)
