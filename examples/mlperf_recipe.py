"""The rules of MLPerf's BERT benchmark: its options, schedule, starting weights and log."""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import pretraining

from bert_parity.fixtures import BertConfig, generate_shard, pretraining_weights

Arrays = dict[str, np.ndarray]

LOSS_SCALE = 1024.0  # Where dynamic scaling starts, in float16.
# The keys of `Lamb`'s state in both frameworks: of each parameter, and of the whole optimiser.
MOMENTS, COUNTERS = ("exp_avg", "exp_avg_sq"), ("steps", "loss_scale", "steps_since_overflow")
_VOCABULARY_MULTIPLE = 8
_BY_WORD = ("bert.embeddings.word_embeddings.weight", "cls.predictions.bias")
_GENERATED_LENGTH = 16


def global_batch(options: argparse.Namespace, ranks: int) -> int:
    return options.batch_size * options.accumulate * ranks


def learning_rate(options: argparse.Namespace, steps_done: int) -> float:
    """A straight rise, if there is a warm-up, and then the line that falls from the peak at step 0."""
    step = steps_done + (options.start_warmup_step != 0)
    if step - options.start_warmup_step < options.warmup_steps:
        return options.learning_rate * (step - options.start_warmup_step) / options.warmup_steps
    return options.learning_rate * max(0.0, 1 - step / options.steps)


def samples_between_evaluations(options: argparse.Namespace, ranks: int) -> int:
    by_the_rules = 25_000 * math.floor(0.05 * (230.23 * global_batch(options, ranks) + 3_000_000) / 25_000)
    return options.eval_every or (by_the_rules if options.shards else 25 * global_batch(options, ranks))


def decays(name: str) -> bool:
    """LAMB also scales a parameter's step by its norm only if it decays."""
    return "bias" not in name and "LayerNorm" not in name


def starting_point(options: argparse.Namespace) -> tuple[BertConfig, Arrays]:
    """The config, and the weights of --init-checkpoint if there is one. The vocabulary is padded."""
    if options.init_checkpoint:
        config, weights = pretraining_weights(options.init_checkpoint, config=options.config)
    else:
        config, weights = pretraining.model_config(options), {}
        if not options.config and not options.shards and not options.eval_shards:
            config.max_position_embeddings = _GENERATED_LENGTH
    extra = -config.vocab_size % _VOCABULARY_MULTIPLE
    for name in weights.keys() & _BY_WORD:
        weights[name] = np.pad(weights[name], [(0, extra)] + [(0, 0)] * (weights[name].ndim - 1))
    return config.replace(vocab_size=config.vocab_size + extra), weights


def random_weights(shapes: dict[str, tuple[int, ...]], config: BertConfig, seed: int) -> Arrays:
    """BERT's initial weights, drawn by NumPy so that both frameworks start from the same."""
    generator, deviation = np.random.default_rng(seed % 2**64), np.float32(config.initializer_range)
    return {
        name: deviation * generator.standard_normal(shapes[name], np.float32)
        if decays(name)
        else np.full(shapes[name], name.endswith("LayerNorm.weight"), np.float32)
        for name in sorted(shapes)
    }


def generated_shard(folder: str, config: BertConfig, samples: int, seed: int) -> Path:
    """Every rank writes the same samples into its own folder."""
    path, length = (
        Path(folder, f"generated-{seed}.hdf5"),
        min(_GENERATED_LENGTH, config.max_position_embeddings),
    )
    generate_shard(
        path,
        samples=samples,
        max_length=length,
        vocab_size=min(config.vocab_size, 2**15),
        seed=seed,
        words_per_topic=1,
    )
    return path


class BenchmarkLog(pretraining.Output):
    """Progress lines, and the events that ruleset 5.0.0 asks for. A block ends with an evaluation."""

    def __init__(self, options: argparse.Namespace, rank: int, ranks: int, resumed: bool) -> None:
        super().__init__(options.events, rank, append=resumed)
        self._options, self._batch = options, global_batch(options, ranks)
        self._since = time.perf_counter()
        self.emit("start", "init_start")
        for key, value in {
            "submission_benchmark": "bert",
            "submission_division": "closed",
            "seed": options.seed,
            "global_batch_size": self._batch,
            "gradient_accumulation_steps": options.accumulate,
            "opt_name": "lamb",
            "opt_base_learning_rate": options.learning_rate,
            "opt_lamb_epsilon": pretraining.EPSILON,
            "opt_lamb_beta_1": options.betas[0],
            "opt_lamb_beta_2": options.betas[1],
            "opt_lamb_weight_decay_rate": options.weight_decay,
            "opt_lamb_learning_rate_decay_poly_power": 1.0,
            "opt_learning_rate_training_steps": options.steps,
            "opt_learning_rate_warmup_steps": options.warmup_steps,
            "num_warmup_steps": options.warmup_steps,
            "start_warmup_step": options.start_warmup_step,
        }.items():
            self.emit("event", key, value)

    def start(self, where: str) -> None:
        self.say(
            f"Training on {where}: up to {self._options.steps} steps of {self._batch} sequences, with LAMB"
        )
        self.emit("event", "cache_clear", True)
        self.emit("end", "init_stop")
        self.emit("start", "run_start")

    def block_started(self, samples: int) -> None:
        self.emit("start", "block_start", samples_count=samples)
        self._since = time.perf_counter()

    def progress(self, step: int, loss: float, sequences: float, tokens: float) -> None:
        """`sequences` and `tokens` are those since the last line, or since the block began."""
        then, self._since = self._since, time.perf_counter()
        seconds, steps = self._since - then, self._options.steps
        self.say(
            f"step {step:>{len(str(steps))}}/{steps}  loss {loss:.4f}  "
            f"rate {learning_rate(self._options, step - 1):.2e}  "
            f"{sequences / seconds:,.0f} sequences/s  {tokens / seconds:,.0f} tokens/s"
        )
        self.emit("event", "tracked_stats", {"loss": loss, "throughput": sequences / seconds}, step=step)

    def block_stopped(self, samples: int) -> None:
        self.emit("end", "block_stop", samples_count=samples)
        self.emit("start", "eval_start", samples_count=samples, epoch_num=samples)

    def evaluated(self, samples: int, accuracy: float) -> None:
        self.say(f"held out: masked-LM accuracy {accuracy:.4f} after {samples:,} samples")
        self.emit("event", "eval_accuracy", accuracy, samples_count=samples, epoch_num=samples)
        self.emit("end", "eval_stop", samples_count=samples, epoch_num=samples)

    def finish(self, samples: int, held_out: int, reached: bool) -> None:
        self.say(f"The target of {self._options.target_accuracy:g} was {'' if reached else 'not '}reached.")
        self.emit("event", "train_samples", samples)
        self.emit("event", "eval_samples", held_out)
        self.emit("end", "run_stop", status="success" if reached else "aborted", samples_count=samples)
