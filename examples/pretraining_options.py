"""The command line of pretrain_pytorch.py and pretrain_paddle.py."""

import argparse
import math
from collections.abc import Callable, Sequence

from pretraining import TARGET_ACCURACY, WEIGHT_DECAY


def number(kind: type, allowed: Callable[[float], bool], remedy: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        if not allowed(kind(text)):
            raise argparse.ArgumentTypeError(f"give {remedy}")
        return kind(text)

    convert.__name__ = kind.__name__  # For argparse's message.
    return convert


positive = number(int, lambda value: value >= 1, "1 or more")
finite = number(float, lambda value: 0 <= value < math.inf, "a finite number, 0 or more")

# The options of --optimizer lamb alone. The defaults are MLPerf's reference for a batch of 448.
LAMB_OPTIONS = {
    "--init-checkpoint": {
        "metavar": "PATH",
        "help": "weights with both heads to start from (default: random)",
    },
    "--checkpoint": {
        "metavar": "F.safetensors",
        "help": "save the run here, and resume it if the file exists",
    },
    "--checkpoint-every": {"type": positive, "metavar": "STEPS", "help": "besides after each evaluation"},
    "--readers": {"type": positive, "default": 4, "metavar": "N", "help": "for each process (default: 4)"},
    "--accumulate": {"type": positive, "default": 1, "metavar": "N", "help": "batches a step (default: 1)"},
    "--betas": {
        "type": number(float, lambda value: 0 <= value < 1, "at least 0 and less than 1"),
        "nargs": 2,
        "default": [0.9, 0.999],
        "help": "default: 0.9 0.999",
    },
    "--weight-decay": {"type": finite, "default": WEIGHT_DECAY, "help": "default: %(default)s"},
    "--warmup-steps": {
        "type": number(int, lambda value: value >= 0, "0 or more"),
        "default": 0,
        "help": "default: 0",
    },
    "--start-warmup-step": {
        "type": number(int, lambda value: value <= 0, "0 or less"),
        "default": 0,
        "help": "below 0, the run begins within its warm-up (default: 0)",
    },
    "--eval-every": {"type": positive, "metavar": "SAMPLES", "help": "default: MLPerf's, 150,000 or more"},
    "--eval-samples": {"type": positive, "default": 10_000, "metavar": "N", "help": "default: %(default)s"},
    "--target-accuracy": {
        "type": number(float, lambda value: 0 < value <= 1, "more than 0, and at most 1"),
        "default": TARGET_ACCURACY,
        "help": "stop at this masked-LM accuracy (default: %(default)s)",
    },
}


def option_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--optimizer", choices=("adamw", "lamb"), default="adamw", help="lamb selects MLPerf's whole recipe")
    add("--shards", nargs="+", metavar="PATH", help="MLPerf shards, or their folder (default: generated)")
    add("--eval-shards", nargs="+", metavar="PATH", help="held-out shards")
    add("--config", metavar="F.json", help="a bert_config.json (default: 2 layers, 64 wide)")
    add("--steps", type=positive, help="default: 200; with lamb 6700, or 500 for the small model")
    add("--batch-size", type=positive, default=16, help="for each process (default: %(default)s)")
    add(
        "--learning-rate",
        type=finite,
        help="the peak (default: 1e-4, and with lamb 4.25e-4; for the small model 2e-3 and 1e-2)",
    )
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16", "float8"),
        help="default: bfloat16 on a GPU, else float32; float8 needs lamb",
    )
    add("--device", choices=("auto", "cpu"), default="auto", help="default: a GPU if there is one")
    add("--seed", type=int, default=0)
    add("--events", metavar="FILE", help="write the MLPerf events here, and not to standard output")
    group = parser.add_argument_group("with --optimizer lamb")
    for name, description_of_option in LAMB_OPTIONS.items():
        group.add_argument(name, **description_of_option)
    return parser


def parse(parser: argparse.ArgumentParser, words: Sequence[str] | None) -> argparse.Namespace:
    """With the defaults that depend on the optimiser filled in."""
    options = parser.parse_args(words)
    if options.optimizer == "adamw":
        for name, described in LAMB_OPTIONS.items():
            if getattr(options, name[2:].replace("-", "_")) != described.get("default"):
                parser.error(f"{name} needs --optimizer lamb")
        if options.dtype == "float8":
            parser.error("--dtype float8 needs --optimizer lamb")
        options.steps = options.steps or 200
        return options
    if options.shards and not options.eval_shards:
        parser.error("--optimizer lamb trains until a held-out accuracy, so --shards needs --eval-shards")
    if options.checkpoint_every and not options.checkpoint:
        parser.error("--checkpoint-every needs --checkpoint")
    steps, rate = (6700, 4.25e-4) if options.config or options.init_checkpoint else (500, 1e-2)
    options.steps = options.steps or steps
    options.learning_rate = rate if options.learning_rate is None else options.learning_rate
    return options
