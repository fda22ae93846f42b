"""`bert-parity convert`."""

import argparse

from bert_parity.fixtures.io.export import convert_checkpoint
from bert_parity.fixtures.naming.schemes import SCHEMES
from bert_parity.parity.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="NAME|DIR|FILE", help="the checkpoint to read")
    add("destination", metavar="DIR|FILE", help="a file's ending gives its format")
    add(
        "--scheme",
        choices=list(SCHEMES),
        help="whose names (default: paddlenlp for .pdparams, else huggingface)",
    )
    options.add_dtype_option(parser)
    add("--encoder-only", action="store_true", help="leave out the embeddings and the pooler")
    add("--config", metavar="F.json", help="the source's config, if it is not beside it")
    add("--mapping", metavar="F.json", help="roles for parameter names that are not recognised")


def run(arguments: argparse.Namespace) -> int:
    named = {
        name: getattr(arguments, name) for name in ("scheme", "dtype", "encoder_only", "config", "mapping")
    }
    print(f"Wrote {convert_checkpoint(arguments.source, arguments.destination, **named)}")
    return 0
