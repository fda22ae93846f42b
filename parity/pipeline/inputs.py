"""Choosing the fixture, from whichever source was named."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from bert_parity.fixtures import checkpoint_fixture, shard_fixture
from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.core.textfile import read_json_object
from bert_parity.fixtures.io.fixture_file import load_fixture
from bert_parity.fixtures.naming.recognition import Recogniser
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.generate import preset_fixture
from bert_parity.parity.core.settings import Settings

# The options that each source takes, besides `layers`.
_TAKES = {
    "preset": ("lengths", "batch", "max_length", "shard"),
    "checkpoint": ("text", "config", "shard", "batch"),
    "fixture": (),
}
FIXTURE_OPTIONS = (*_TAKES, "text", "config", "shard", "lengths", "batch", "max_length", "layers")


def choose_fixture(settings: Settings, layers: int | None = None, **options: Any) -> Fixture:
    """`options` are the command line's, under their Python names, and None where not given."""
    given = {name: value for name, value in options.items() if value is not None}
    sources = [name for name in _TAKES if name in given]
    if len(sources) > 1:
        raise InputError(f"Both --{sources[0]} and --{sources[1]} were given. Give one source of weights.")
    if settings.keep_weights and sources in ([], ["preset"]):
        raise InputError("--keep-weights needs the weights that the model should hold. Give --checkpoint.")
    kind = sources[0] if sources else "preset"
    source = given.pop(kind, "tiny")
    if stray := [name for name in given if name not in _TAKES[kind]]:
        raise InputError(f"--{stray[0].replace('_', '-')} does not apply to a {kind}. Leave it out.")
    if kind == "fixture":
        fixture = source if isinstance(source, Fixture) else load_fixture(source)
        return fixture if layers is None else fixture.first_layers(layers)
    if "shard" in given:
        if stray := [name for name in ("lengths", "max_length", "text") if name in given]:
            raise InputError(
                f"--{stray[0].replace('_', '-')} does not apply to a shard's tokens. Leave it out."
            )
        shard = given.pop("shard")
        return shard_fixture(
            shard, **{kind: source}, seed=settings.seed, layers=layers, embeddings=True, **given
        )
    if kind == "preset":
        return preset_fixture(source, seed=settings.seed, layers=layers, **given)
    if "batch" in given:
        raise InputError("--batch does not apply to a checkpoint, whose batch is its text. Give --text.")
    read = partial(checkpoint_fixture, source, seed=settings.seed, layers=layers, embeddings=True, **given)
    try:
        return read()
    except InputError:
        if not settings.mapping:
            raise
    # The mapping is for the target's names, and could misread a checkpoint that has well-known ones.
    return read(mapping=settings.mapping)


def read_mapping(
    mapping: Mapping[str, str | None] | str | os.PathLike[str] | None, roles: bool = True
) -> dict[str, str | None] | None:
    """Without `roles`, its values may be names in a reference model."""
    if mapping is None:
        return None
    if roles:
        Recogniser(mapping)  # It refuses a bad one, and names the file.
    return dict(read_json_object(mapping) if isinstance(mapping, str | os.PathLike) else mapping)
