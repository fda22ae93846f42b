"""FasterTransformer's decoder, step by step, in three runs.

"free" feeds each output back in, so errors add up. "fed" is given the oracle's outputs of that run instead,
so each step answers for itself. Without a final norm those inputs grow and soon all point one way, which
hides faults in self-attention; "fresh" therefore has a new random input for every step.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from bert_parity.encoders.compat.decoder_weights import NAMES, cache_shapes, layer_shapes
from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import Array, cast, download
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.replacements import oracle
from bert_parity.parity.replacements.replacement import (
    TIMING,
    Arrays,
    OracleResults,
    Replacement,
    Trial,
    draw_lengths,
    draw_parameter,
    for_oracle,
)

RUNS = ("free", "fed", "fresh")

_WARM_UPS, _TIMED = 3, 5

Step = Callable[[Any], Any]


@dataclass(frozen=True)
class Decoder(Replacement):
    name = "decoder"

    layers: int = 2
    steps: int | None = None
    time: bool = False

    @property
    def step_count(self) -> int:
        return self.steps or self.length

    def elements(self) -> int:
        tokens = self.batch * (self.length + self.step_count)
        return 16 * self.layers * self.width**2 + (4 * self.layers + 6) * tokens * self.width

    def inputs(self, settings: Settings, xp: ModuleType) -> Arrays:
        if settings.dropout is not None:
            raise InputError("The decoder has no dropout. Leave out --dropout.")
        seed, width = settings.seed, self.width
        given = {
            f"{layer}.{name}": draw_parameter(seed, f"{layer}.{name}", shape, shape[0], name.endswith("gain"))
            for layer in range(self.layers)
            for name, shape in zip(NAMES, layer_shapes(width), strict=True)
        }
        given["memory"] = draws.normal(seed, "memory", (self.batch, self.length, width))
        given["lengths"] = draw_lengths(seed, self.batch, self.length)
        given["fresh"] = draws.normal(seed, "inputs", (self.step_count, self.batch, 1, width))
        given["free"] = given["fresh"][:1].copy()
        given["fresh"][0] *= np.float32(oracle.DECODER_EPS**0.5)  # on which the first norm's eps matters
        outputs, _ = self.generate(for_oracle(given, Exact(), settings.dtype, xp), Exact(), "free")
        given["fed"] = np.concatenate([given["free"], np.stack(outputs)[:-1].astype(np.float32)])
        return given

    def not_checked(self, settings: Settings) -> list[str]:
        return ["padded rows of the memory cache", "the eps of any norm but the first"]

    def truth(self, given: Mapping[str, Array], arithmetic: Exact, settings: Settings) -> OracleResults:
        truth = OracleResults()
        for run in RUNS:
            outputs, decoder = self.generate(given, arithmetic, run)
            truth.values |= {f"forward/{run}.{step}": output for step, output in enumerate(outputs)}
        caches = (
            np.array([[download(part) for part in layer] for layer in cache])
            for cache in (decoder.steps, decoder.remembered)
        )
        truth.values |= self._caches(given["lengths"], *caches)
        return truth

    def generate(
        self, given: Mapping[str, Array], arithmetic: Exact, run: str
    ) -> tuple[list[np.ndarray], oracle.Decoder]:
        decoder = oracle.Decoder(
            arithmetic, self._layers(given.__getitem__), self.heads, given["memory"], given["lengths"]
        )
        return [download(output) for output in self._steps(decoder.step, given[run])], decoder

    def _layers(self, get: Callable[[str], Any]) -> list[list[Any]]:
        return [[get(f"{layer}.{name}") for name in NAMES] for layer in range(self.layers)]

    def _steps(self, step: Step, inputs: Any) -> list[Any]:
        """Once the inputs run out, each output is the next input."""
        outputs: list[Any] = []
        for index in range(self.step_count):
            outputs.append(step(inputs[index] if index < len(inputs) else outputs[-1]))
        return outputs

    def _caches(self, lengths: np.ndarray, steps: np.ndarray, remembered: np.ndarray) -> Arrays:
        """From [layers, 2, batch, length, width]. A key's bias shows here, and in no output."""
        real = np.arange(self.length) < lengths[:, None]
        return {
            f"forward/layer{layer}.{cache}_{part}": array[layer, index]
            for layer in range(self.layers)
            for cache, array in (("self", steps), ("memory", remembered[:, :, real]))
            for index, part in enumerate(("keys", "values"))
        }

    def run(self, trial: Trial) -> Arrays:
        framework = trial.framework
        results: Arrays = {}
        target = (_Plain if trial.plain else _Fused)(
            self, trial, SimpleNamespace(layer_num=self.layers, w=self._layers(trial.tensor))
        )
        inputs = {
            run: [framework.tensor(x) for x in cast(trial.given[run], trial.settings.dtype)] for run in RUNS
        }
        with framework.running(gradients=False):
            for run in RUNS:
                target.restart()
                outputs = self._steps(target.step, inputs[run])
                results |= {
                    f"forward/{run}.{step}": framework.array(output) for step, output in enumerate(outputs)
                }
            results |= self._caches(trial.given["lengths"], *target.caches())
            if self.time:
                times = [self._seconds(trial, target, inputs["free"]) for _ in range(_WARM_UPS + _TIMED)]
                results[f"{TIMING}/seconds"] = np.array(statistics.median(times[_WARM_UPS:]))
        return results

    def _seconds(self, trial: Trial, target: "_Fused | _Plain", inputs: list[Any]) -> float:
        """One generation. Copying a tensor to the host waits for all that was queued before it."""
        target.restart()
        trial.framework.array(inputs[0])
        start = time.perf_counter()
        trial.framework.array(self._steps(target.step, inputs)[-1])
        return time.perf_counter() - start


class _Fused:
    def __init__(self, subject: Decoder, trial: Trial, weights: Any) -> None:
        build, dtype = trial.stand_in or trial.ours(".decoder").CustomDecoder, trial.settings.dtype
        self._decoder = build(subject.layers, subject.heads, subject.head_size, weights, dtype == "float16")
        self._trial, self._memory, self._lengths = trial, trial.tensor("memory"), trial.tensor("lengths")
        shapes = cache_shapes(subject.layers, subject.batch, 1, subject.length, subject.width)
        self._zeros = [cast(np.zeros(shape, np.float32), dtype) for shape in shapes]

    def restart(self) -> None:
        self._caches: list[Any] = []  # first freed, as between two generations
        self._caches = [self._trial.framework.tensor(zeros) for zeros in self._zeros]

    def step(self, x: Any) -> Any:
        output, *self._caches = self._decoder(x, self._memory, self._lengths, *self._caches)
        return output

    def caches(self) -> tuple[np.ndarray, np.ndarray]:
        # Through our own kernels: a Paddle whose kernels do not run cannot copy a strided tensor.
        steps, remembered = (_read(self._trial, cache) for cache in self._caches)
        return steps.swapaxes(2, 3), remembered


def _read(trial: Trial, tensor: Any) -> np.ndarray:
    return trial.ours(".bridge").BRIDGE.read(tensor)


class _Plain:
    def __init__(self, subject: Decoder, trial: Trial, weights: Any) -> None:
        self._trial, self._ours, self._memory = trial, trial.ours(".decoder"), trial.tensor("memory")
        self._decoder = self._ours.ONMTDecoder(subject.layers, subject.heads, subject.head_size, weights)
        self._padding = trial.framework.tensor(
            np.arange(subject.length) >= trial.given["lengths"][:, None, None]
        )

    def restart(self) -> None:
        self._cache = self._ours.init_onmt_cache(self._decoder.layer_num, self._memory)

    def step(self, x: Any) -> Any:
        return self._decoder(x, self._memory, self._padding, self._cache, 0)

    def caches(self) -> tuple[np.ndarray, np.ndarray]:
        def gathered(cache: str) -> np.ndarray:
            names = f"{cache}_keys", f"{cache}_values"
            return np.array(
                [
                    [oracle.join(_read(self._trial, layer[name])) for name in names]
                    for layer in self._cache.values()
                ]
            )

        return gathered("self"), gathered("memory")
