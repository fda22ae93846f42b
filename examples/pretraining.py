"""What the two frameworks' examples share: the model's config, the log, and AdamW's data and schedule."""

import argparse
import contextlib
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bert_parity.fixtures import BertConfig, InputError, ShardDataset, generate_shard

try:
    from mlperf_logging import mllog
except ImportError:
    mllog = None

SMALL = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 256,
    "initializer_range": 0.12,  # At this width, BERT's 0.02 would learn little in 200 steps.
}
WEIGHT_DECAY, EPSILON, MAX_GRADIENT_NORM = 0.01, 1e-6, 1.0
WARM_UP = 0.1  # Of all steps.
REPORT_EVERY = 20
TARGET_ACCURACY = 0.72  # MLPerf calls a run that ends below this "aborted".


def model_config(options: argparse.Namespace) -> BertConfig:
    if options.config:
        return BertConfig.from_json_file(options.config)
    # Real shards hold ids from BERT's whole vocabulary.
    return BertConfig.from_dict(SMALL | ({"vocab_size": 30522} if options.shards else {}))


def datasets(
    options: argparse.Namespace, config: BertConfig, rank: int, ranks: int, folder: str
) -> tuple[ShardDataset, ShardDataset | None]:
    """This rank's share of the training data, and of the held-out data if there is any."""
    training, held_out = options.shards, options.eval_shards
    if not training:  # Every rank writes the same samples into its own folder.
        training, spare = Path(folder, "training.hdf5"), Path(folder, "held-out.hdf5")
        sizes = {"max_length": 64, "vocab_size": min(config.vocab_size, 2**15)}
        generate_shard(training, samples=max(1024, options.batch_size * ranks), seed=0, **sizes)
        generate_shard(spare, samples=max(256, ranks), seed=1, **sizes)
        held_out = held_out or spare
    dataset = ShardDataset(training, rank=rank, world_size=ranks)
    if len(dataset) < options.batch_size:
        raise InputError(f"Each process has {len(dataset)} samples. Give a smaller --batch-size.")
    if dataset.max_length > config.max_position_embeddings:
        raise InputError(f"The samples have {dataset.max_length} positions. Give a --config with as many.")
    return dataset, held_out and ShardDataset(held_out, rank=rank, world_size=ranks)


def endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def peak_learning_rate(options: argparse.Namespace) -> float:
    return options.learning_rate or (1e-4 if options.config else 2e-3)


def learning_rate_factor(steps_done: int, steps: int) -> float:
    """BERT's schedule: a straight rise to 1, then a straight fall towards 0."""
    rising = max(1, round(WARM_UP * steps))
    return min((steps_done + 1) / rising, (steps - steps_done) / max(1, steps - rising))


@contextlib.contextmanager
def workspace() -> Iterator[str]:
    """A temporary folder. Bad input ends the run with one line."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield folder
    except InputError as error:
        print(error, file=sys.stderr)
        raise SystemExit(2) from None


class Output:
    """Printed lines and MLPerf's events, from rank 0 alone."""

    def __init__(self, events: str | None, rank: int, append: bool = False) -> None:
        self._speaks, self._events = rank == 0, None
        if self._speaks and mllog is None:
            print("No MLPerf events will be logged: pip install mlperf-logging", file=sys.stderr)
        elif self._speaks:
            self._events = mllog.get_mllogger()
            mllog.config(root_dir=str(Path(__file__).parent), default_stack_offset=2)
            try:
                if events:
                    self._events.logger.handlers = [logging.FileHandler(events, "a" if append else "w")]
            except OSError as error:
                raise InputError(
                    f"{events}: cannot be written ({error.strerror}). Give another path."
                ) from None

    def say(self, line: str) -> None:
        if self._speaks:
            print(line, flush=True)

    def emit(self, kind: str, key: str, value: object = None, **metadata: object) -> None:
        if self._events:
            getattr(self._events, kind)(key, value, metadata)


class Log(Output):
    """What the AdamW loops report."""

    def __init__(self, options: argparse.Namespace, rank: int, ranks: int) -> None:
        super().__init__(options.events, rank)
        self._steps, self._batch = options.steps, options.batch_size * ranks
        self._last, self._accuracy = (0, time.perf_counter()), 0.0
        self.emit("start", "init_start")
        self.emit("event", "submission_benchmark", "bert")
        self.emit("event", "seed", options.seed)
        self.emit("event", "global_batch_size", self._batch)
        self.emit("event", "opt_base_learning_rate", peak_learning_rate(options))
        self.emit("event", "opt_learning_rate_training_steps", options.steps)

    def start(self, where: str) -> None:
        self.say(f"Training on {where}: {self._steps} steps of {self._batch} sequences")
        self.emit("end", "init_stop")
        self.emit("start", "run_start")
        self._last = 0, time.perf_counter()

    def is_due(self, step: int) -> bool:
        """Reading the loss waits for the GPU and for the other ranks, so it is not done at every step."""
        return step in (1, self._steps) or step % REPORT_EVERY == 0

    def progress(self, step: int, loss: float) -> None:
        (then, started), self._last = self._last, (step, time.perf_counter())
        rate = (step - then) * self._batch / (self._last[1] - started)
        self.say(
            f"step {step:>{len(str(self._steps))}}/{self._steps}  loss {loss:.4f}  {rate:,.0f} sequences/s"
        )
        self.emit("event", "tracked_stats", {"loss": loss, "throughput": rate}, step=step)

    def evaluated(self, words_right: float, words: float, pairs_right: float, pairs: float) -> None:
        self._accuracy = accuracy = words_right / max(words, 1)
        self.say(
            f"held out: masked-LM accuracy {accuracy:.3f}, next-sentence accuracy {pairs_right / pairs:.3f}"
        )
        self.emit("event", "eval_accuracy", accuracy, epoch_num=self._steps * self._batch)

    def finish(self) -> None:
        self.emit("event", "train_samples", self._steps * self._batch)
        self.emit("end", "run_stop", status="success" if self._accuracy >= TARGET_ACCURACY else "aborted")
