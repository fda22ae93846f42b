"""The benchmark's loop, for either framework: train, evaluate, save, and stop at the target."""

import argparse
import contextlib
import dataclasses
import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, SupportsFloat

import mlperf_data
import mlperf_recipe as recipe
import numpy as np
import pretraining
from mlperf_data import Batch

from bert_parity.fixtures import BertConfig, InputError, TrainingState, wikipedia_lengths

# A resumed run is the same run only if these options are.
_DECISIVE = (
    *("seed", "steps", "batch_size", "accumulate", "dtype", "learning_rate"),
    *("betas", "weight_decay", "warmup_steps", "start_warmup_step"),
)


class Learner(Protocol):
    """One process's `BertForPreTraining` and `Lamb`. Results stay on the card until `float` reads them."""

    shapes: dict[str, tuple[int, ...]]

    def set_weights(self, weights: recipe.Arrays) -> None: ...
    def backward(self, batch: Batch, dropout_key: int, is_last: bool) -> SupportsFloat:
        """Add a batch's gradients, and return its loss. A step's last batch brings the ranks together."""

    def update(self, learning_rate: float) -> None: ...
    def drop_gradients(self) -> None: ...
    def score(self, batch: Batch) -> tuple[SupportsFloat, SupportsFloat]:
        """The masked words' accuracy, and their number."""

    def sum_over_ranks(self, values: Sequence[float]) -> list[float]: ...
    def state(self) -> TrainingState: ...
    def restore(self, state: TrainingState) -> None: ...


@dataclasses.dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    samples: int = 0
    accuracy: float = 0.0  # At the last evaluation.


def run(
    options: argparse.Namespace,
    build: Callable[[BertConfig], Learner],
    device: str,
    rank: int,
    ranks: int,
    folder: str,
) -> None:
    options.dtype = options.dtype or ("float32" if device == "cpu" else "bfloat16")
    saved = _saved_state(options.checkpoint)
    log = recipe.BenchmarkLog(options, rank, ranks, resumed=saved is not None)
    config, weights = recipe.starting_point(options)
    training = mlperf_data.shard_files(options.shards or [recipe.generated_shard(folder, config, 2048, 0)])
    held_out = mlperf_data.shard_files(
        options.eval_shards or [recipe.generated_shard(folder, config, 256, 1)]
    )
    stream = mlperf_data.SampleStream(training, config, options.seed)
    with contextlib.closing(mlperf_data.Readers(stream, options.readers)) as readers:
        learner = build(config)
        benchmark = Benchmark(options, learner, log, rank, ranks, _settings(options, config, training, ranks))
        if saved:
            benchmark.resume(saved)
        else:
            learner.set_weights(weights or recipe.random_weights(learner.shapes, config, options.seed))
        del saved, weights  # Gigabytes.
        _warm_up(learner, config, options.batch_size)
        mlperf_data.forget_cached([*training, *held_out])

        log.start(f"{ranks} x {device} in {options.dtype}")  # The rules let no data be read before this.
        benchmark.train(
            readers.batches(benchmark.own_positions()),
            mlperf_data.held_out_batches(
                held_out, config, options.eval_samples, options.batch_size, rank, ranks
            ),
        )


class Benchmark:
    def __init__(
        self,
        options: argparse.Namespace,
        learner: Learner,
        log: recipe.BenchmarkLog,
        rank: int,
        ranks: int,
        settings: dict[str, Any],
    ) -> None:
        self._options, self._learner, self._log, self._settings = options, learner, log, settings
        self._rank, self._ranks, self._at = rank, ranks, Position()
        self._sequences = self._tokens = 0  # This rank's, since the last progress line.

    def own_positions(self) -> Iterator[range]:
        """Where this rank's batches lie in the stream of samples, from here on."""
        size = self._options.batch_size
        starts = itertools.count(self._at.samples + self._rank * size, self._ranks * size)
        return (range(start, start + size) for start in starts)

    def train(self, batches: Iterator[Batch], held_out: list[Batch]) -> None:
        options, log, at = self._options, self._log, self._at
        interval = recipe.samples_between_evaluations(options, self._ranks)
        size, words = self._learner.sum_over_ranks(
            [
                sum(len(ids) for ids, *_ in held_out),
                sum(np.count_nonzero(labels) for *_, labels, _ in held_out),
            ]
        )
        if not words:
            raise InputError("The held-out samples have no masked word. Give other --eval-shards.")
        placed = zip(self.own_positions(), batches, strict=True)
        while at.step < options.steps and at.accuracy < options.target_accuracy:
            log.block_started(at.samples)
            self._train_block(placed, until=(at.samples // interval + 1) * interval)
            log.block_stopped(at.samples)
            at.accuracy = self._accuracy(held_out)
            log.evaluated(at.samples, at.accuracy)
            self._save()
        log.finish(at.samples, round(size), at.accuracy >= options.target_accuracy)

    def resume(self, state: TrainingState) -> None:
        path, shapes = self._options.checkpoint, {name: array.shape for name, array in state.weights.items()}
        if shapes != self._learner.shapes or "position" not in state.progress:
            raise InputError(
                f"{path}: is a run of another model. Give its --config, or another --checkpoint."
            )
        self._at, before = Position(**state.progress["position"]), state.progress["settings"]
        if before["--dtype"] != self._options.dtype:
            del state.progress["optimizer"]["loss_scale"]  # Only float16 has one, and starts it afresh.
        self._learner.restore(state)
        self._log.say(f"Resuming {path} after step {self._at.step}")
        for name, value in self._settings.items():
            if before.get(name, value) != value:
                self._log.say(f"The run goes on differently: {name} was {before[name]}, and is {value}")

    def _train_block(self, placed: Iterator[tuple[range, Batch]], until: int) -> None:
        options, at = self._options, self._at
        while True:
            losses = self._step(placed)
            is_last = at.samples >= until or at.step == options.steps
            # Reading a loss waits for the card and for the other ranks, so it is not done at every step.
            if is_last or at.step == 1 or at.step % pretraining.REPORT_EVERY == 0:
                mean = sum(map(float, losses)) / len(losses) / self._ranks
                self._log.progress(
                    at.step, *self._learner.sum_over_ranks([mean, self._sequences, self._tokens])
                )
                self._sequences = self._tokens = 0
            if is_last:
                return
            if options.checkpoint_every and at.step % options.checkpoint_every == 0:
                self._save()

    def _step(self, placed: Iterator[tuple[range, Batch]]) -> list[SupportsFloat]:
        options, losses = self._options, []
        for number, (positions, batch) in enumerate(itertools.islice(placed, options.accumulate), 1):
            # From the batch's place in the stream, so that no generator's state needs saving.
            key = np.random.SeedSequence([options.seed % 2**64, positions.start]).generate_state(1, np.uint64)
            losses.append(self._learner.backward(batch, int(key[0]) >> 2, number == options.accumulate))
            _, _, mask, _, _ = batch
            self._sequences += len(mask)
            self._tokens += np.count_nonzero(mask)
        self._learner.update(recipe.learning_rate(options, self._at.step))
        self._at.step += 1
        self._at.samples += recipe.global_batch(options, self._ranks)
        return losses

    def _accuracy(self, held_out: list[Batch]) -> float:
        """Over all masked words of all ranks, which a mean of the batches' accuracies is not."""
        scores = [self._learner.score(batch) for batch in held_out]
        counts = [(round(float(accuracy) * float(count)), float(count)) for accuracy, count in scores]
        right, words = self._learner.sum_over_ranks([sum(pair[side] for pair in counts) for side in (0, 1)])
        return right / words

    def _save(self) -> None:
        if self._options.checkpoint and self._rank == 0:
            state = self._learner.state()
            state.progress.update(position=dataclasses.asdict(self._at), settings=self._settings)
            state.save(self._options.checkpoint)


def _saved_state(path: str | None) -> TrainingState | None:
    """A place that cannot be written is refused now, and not after hours."""
    if path is None:
        return None
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=Path(path).parent).close()
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror}). Give another --checkpoint."
        ) from None
    return TrainingState.load(path) if os.path.exists(path) else None


def _settings(
    options: argparse.Namespace, config: BertConfig, files: list[Path], ranks: int
) -> dict[str, Any]:
    listing = hashlib.sha256(repr([(file.name, file.stat().st_size) for file in files]).encode()).hexdigest()
    return {
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in _DECISIVE},
        **{f"the config's {name}": getattr(config, name) for name in BertConfig().to_dict()},
        "the number of processes": ranks,
        "the list of shards": f"{len(files)} files, with the hash {listing[:8]}",
    }


def _warm_up(learner: Learner, config: BertConfig, batch_size: int) -> None:
    """A pass over made-up tokens, which compiles the kernels before the clock starts.

    PyTorch's DDP also regroups its gradients after one pass. A resumed run would sum them in another order.
    """
    positions = np.arange(config.max_position_embeddings)
    mask = (positions < wikipedia_lengths(batch_size, 0, len(positions))[:, None]).astype(np.int64)
    batch = mask, 0 * mask, mask, mask * (positions % 7 == 0), np.zeros(batch_size, np.int64)
    try:
        learner.backward(batch, 0, True)
    except (ValueError, RuntimeError) as error:  # Such as FP8 on an older card, or too little memory.
        raise InputError(f"The model cannot run a batch of {batch_size}: {error}") from error
    learner.drop_gradients()
