"""The benchmark's model and optimiser in Paddle: a `Learner` for mlperf_run.py.

In one process it uses none of Paddle's kernels, so it also runs on a build that has none for the card.
"""

import argparse
import contextlib
from collections.abc import Sequence

import mlperf_recipe as recipe
import numpy as np
import paddle
import pretraining
from mlperf_data import Batch
from paddle import Tensor, distributed

from bert_parity.encoders.paddle import BertConfig, BertForPreTraining, Lamb
from bert_parity.fixtures import TrainingState


class Learner:
    def __init__(self, options: argparse.Namespace, config: BertConfig) -> None:
        self._model = self._replica = BertForPreTraining(config, compute_dtype=options.dtype)
        if distributed.get_world_size() > 1:
            self._replica = paddle.DataParallel(self._model)
        named = dict(self._model.named_parameters())
        self.shapes = {name: tuple(parameter.shape) for name, parameter in named.items()}
        # In the order of PyTorch's two groups, so that the gradients' norm is the same sum.
        self._parameters = {
            name: named[name] for name in sorted(named, key=lambda name: not recipe.decays(name))
        }
        decaying = {parameter.name for name, parameter in named.items() if recipe.decays(name)}
        self._optimizer = Lamb(
            lamb_weight_decay=options.weight_decay,
            beta1=options.betas[0],
            beta2=options.betas[1],
            epsilon=pretraining.EPSILON,
            parameters=list(self._parameters.values()),
            exclude_from_weight_decay_fn=lambda parameter: parameter.name not in decaying,
            max_grad_norm=pretraining.MAX_GRADIENT_NORM,
            loss_scale=recipe.LOSS_SCALE if options.dtype == "float16" else None,
        )

    def set_weights(self, weights: recipe.Arrays) -> None:
        for name, parameter in self._parameters.items():
            parameter.set_value(weights[name])

    def backward(self, batch: Batch, dropout_key: int, is_last: bool) -> Tensor:
        self._model.train()
        with contextlib.nullcontext() if is_last or self._replica is self._model else self._replica.no_sync():
            loss, _, _ = self._replica(*batch, dropout_key=dropout_key)
            self._optimizer.backward(loss)
        return loss.detach()

    def update(self, learning_rate: float) -> None:
        self._optimizer.set_lr(learning_rate)
        self._optimizer.step()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        self._optimizer.clear_grad()

    @paddle.no_grad()
    def score(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self._model.eval()
        _, accuracy, count = self._model(*batch)
        return accuracy, count

    def sum_over_ranks(self, values: Sequence[float]) -> list[float]:
        if distributed.get_world_size() == 1:
            return list(values)
        sums = paddle.to_tensor(np.array(values, np.float64))
        distributed.all_reduce(sums)
        return sums.tolist()

    def state(self) -> TrainingState:
        kept = self._optimizer.state_dict()["state"]  # By number. The first also holds the counters.
        return TrainingState(
            {name: parameter.numpy() for name, parameter in self._parameters.items()},
            *(
                {name: kept[at][key].numpy() for at, name in enumerate(self._parameters)}
                for key in recipe.MOMENTS
            ),
            {"optimizer": {key: float(kept[0][key]) for key in recipe.COUNTERS}},
        )

    def restore(self, state: TrainingState) -> None:
        self.set_weights(state.weights)
        kept = {
            at: dict(
                zip(recipe.MOMENTS, (state.first_moments[name], state.second_moments[name]), strict=True)
            )
            for at, name in enumerate(self._parameters)
        }
        kept[0] |= state.progress["optimizer"]
        self._optimizer.set_state_dict({"state": kept})
