"""`bert-parity fixture`."""

import argparse

from bert_parity.fixtures.io.fixture_file import STORAGE_DTYPES, save_fixture
from bert_parity.parity.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_output_option(parser, "fixture.h5")
    options.add_fixture_options(parser)
    parser.add_argument("--store", choices=STORAGE_DTYPES, default="float32", help="float16 halves the file")
    parser.add_argument("--encoder-only", action="store_true", help="leave out the embeddings and the pooler")
    parser.add_argument(
        "--mapping", metavar="F.json", help="roles for the checkpoint's names, if they are not recognised"
    )


def run(arguments: argparse.Namespace) -> int:
    fixture = options.fixture_from(arguments, options.settings_from(arguments))
    path = options.output_from(arguments)
    saved = save_fixture(
        fixture.without_embeddings() if arguments.encoder_only else fixture, path, arguments.store
    )
    print(f"Wrote {path}: {saved!r}\nHash {saved.content_hash}")
    return 0
