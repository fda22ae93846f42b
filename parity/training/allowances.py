"""How far a run may drift from the exact one. docs/training.md explains the rule and shows the margins."""

from collections.abc import Callable, Mapping

import numpy as np

from bert_parity.fixtures.model.precision import FLOAT32
from bert_parity.parity.core.results import Divergence, Drift
from bert_parity.parity.training.oracles import Twins
from bert_parity.parity.training.task import History

FACTOR = 5.0
WORST_FACTOR = 10.0  # Adam magnifies the error of the few elements whose gradient is near zero.
_SUM_ROUNDOFFS = 16  # Of float32, for the framework's own sum of the loss.
_ROUNDOFF = FLOAT32.unit_roundoff

_Sizes = tuple[np.ndarray, np.ndarray, np.ndarray]


class Allowances:
    """
    Attributes:
        loss: [steps].
        weights: [parameters, steps], for the root mean square of a parameter's watched elements.
        moved: [parameters, steps]: how far the exact run has taken them, by the same measure.
    """

    def __init__(self, twins: Twins, initial: Mapping[str, np.ndarray]) -> None:
        """`initial` holds the watched elements before the first step."""
        self.exact, honest = twins.exact, twins.honest
        self.names = list(self.exact.watched)
        loss_error = abs(honest.losses - self.exact.losses) + twins.noise.losses
        self.loss = FACTOR * _so_far(loss_error) + _SUM_ROUNDOFFS * _ROUNDOFF * self.exact.losses
        sizes = _sizes(self.names, twins.noise.watched.__getitem__, twins.noise.final.__getitem__)
        watched, overall, worst = map(np.maximum, self._errors(honest), sizes)
        stored = _ROUNDOFF * np.stack([_rms(self.exact.watched[name]) for name in self.names])
        # Each update may round a weight, whether or not it happened to in the honest run.
        rounding = stored * np.sqrt(np.arange(1, stored.shape[1] + 1))
        self.weights = FACTOR * _so_far(_at_least_typical(watched)) + rounding
        self._overall = FACTOR * _at_least_typical(overall) + rounding[:, -1]
        self._worst = WORST_FACTOR * (_at_least_typical(worst) + rounding[:, -1])
        self.moved = np.stack([_rms(self.exact.watched[name] - initial[name]) for name in self.names])

    @property
    def resolution(self) -> np.ndarray:
        """[steps]: the allowance as a share of the distance moved, for the median parameter."""
        return np.median(self.weights / np.maximum(self.moved, np.finfo(np.float32).tiny), axis=0)

    def judge(self, history: History) -> Drift:
        watched, overall, worst = self._errors(history)
        ratios = _ratio(watched, self.weights)
        whole = np.maximum(_ratio(overall, self._overall), _ratio(worst, self._worst))
        ratios[:, -1] = np.maximum(ratios[:, -1], whole)
        loss_ratios = _ratio(abs(history.losses - self.exact.losses), self.loss)
        divergence = self._first_divergence(loss_ratios, ratios)
        return Drift(history.losses, loss_ratios, _rms(watched.T), ratios.max(axis=0), divergence)

    def _first_divergence(self, loss_ratios: np.ndarray, ratios: np.ndarray) -> Divergence | None:
        for index, loss_ratio in enumerate(loss_ratios):
            if loss_ratio > 1:  # A step's loss comes before its update.
                return Divergence(index + 1, "loss", float(loss_ratio))
            worst = int(ratios[:, index].argmax())
            if ratios[worst, index] > 1:
                return Divergence(index + 1, self.names[worst], float(ratios[worst, index]))
        return None

    def _errors(self, history: History) -> _Sizes:
        return _sizes(
            self.names,
            lambda name: history.watched[name] - self.exact.watched[name],
            lambda name: history.final[name] - self.exact.final[name],
        )


def _sizes(
    names: list[str], watched: Callable[[str], np.ndarray], final: Callable[[str], np.ndarray]
) -> _Sizes:
    """By parameter: the watched elements' RMS at each step, and at the end all elements' RMS and largest."""
    sizes = [(_rms(values.ravel()), abs(values).max()) for values in map(final, names)]
    overall, worst = np.transpose(sizes)
    return np.stack([_rms(watched(name)) for name in names]), overall, worst


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values, dtype=np.float64).mean(axis=-1))


def _so_far(errors: np.ndarray) -> np.ndarray:
    """An error that happens to pass through zero at one step says nothing of another run's."""
    return np.maximum.accumulate(errors, axis=-1)


def _at_least_typical(errors: np.ndarray) -> np.ndarray:
    """A parameter's error can rest on a few elements, and so be small by luck. The median one's cannot."""
    return np.maximum(errors, np.median(errors, axis=0))


def _ratio(errors: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(errors), errors / np.maximum(allowed, np.finfo(np.float32).tiny), np.inf)
