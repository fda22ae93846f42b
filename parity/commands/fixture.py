"""`bert-parity fixture`."""

import argparse

from bert_parity.fixtures.hdf5 import STORAGE_DTYPES, save_fixture
from bert_parity.parity.commands import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_output_option(parser, "fixture.h5")
    options.add_fixture_options(parser)
    parser.add_argument("--store", choices=STORAGE_DTYPES, default="float32", help="float16 halves the file")


def run(arguments: argparse.Namespace) -> int:
    fixture = options.fixture_from(arguments, options.settings_from(arguments))
    path = options.output_from(arguments)
    saved = save_fixture(fixture, path, arguments.store)
    print(f"Wrote {path}: {saved!r}\nHash {saved.content_hash}")
    return 0
