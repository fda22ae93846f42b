"""Which workload a check is: encoders against the oracle's roles, or any models against a reference."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line, notify, require_file
from bert_parity.fixtures.core.textfile import read_json_object
from bert_parity.fixtures.io.locate import Location, locate
from bert_parity.fixtures.io.tokenizer import BUILT_IN_TEXT, encode, load_tokenizer, read_lines
from bert_parity.fixtures.model.families import FAMILIES
from bert_parity.fixtures.scenarios.generate import preset_named
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.trace import Header, TraceWriter
from bert_parity.parity.generic.arguments import IDS, MASK
from bert_parity.parity.generic.surveying import as_inputs
from bert_parity.parity.generic.workload import GenericWorkload, Source, reference_failed
from bert_parity.parity.pipeline.encoder import EncoderWorkload
from bert_parity.parity.pipeline.inputs import choose_fixture, read_mapping
from bert_parity.parity.pipeline.stages import Lineup, Workload
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.spec import HUGGING_FACE, Job, RunFailure, Target
from bert_parity.parity.runners.user_model import takes_config, user_function

_CONFIG = "config.json"
_IMPORT_SECONDS = 300


def with_stock_reference(lineup: Lineup, inputs: Any, checkpoint: Any, config: Any = None) -> Lineup:
    """Hugging Face's model is the reference wherever the oracle cannot be."""
    if _has_stock_model(lineup) and checkpoint is None:
        raise InputError(f"{HUGGING_FACE} is Hugging Face's model for a checkpoint. Give --checkpoint.")
    if lineup.reference or checkpoint is None or any(item.built_in for item in lineup.targets):
        return lineup
    needed = _has_stock_model(lineup) or inputs is not None or _is_beyond_the_oracle(checkpoint, config)
    return replace(lineup, reference=Target(HUGGING_FACE)) if needed else lineup


def choose_workload(
    pool: Pool, lineup: Lineup, settings: Settings, inputs: Any, saves_failure: bool = False, **options: Any
) -> Workload[Any]:
    """`options` are those of `choose_fixture`."""
    if inputs is not None and lineup.reference is None:
        raise InputError("--inputs are for a check against a model. Give --reference too.")
    if not is_generic(pool, lineup, settings, inputs, options["checkpoint"], options.get("config")):
        read_mapping(settings.mapping)  # Here its values must be roles.
        return EncoderWorkload(choose_fixture(settings, **options), settings, shrinks=saves_failure)
    if ours := [item.name for item in lineup.targets if item.built_in]:
        raise InputError(
            f"{ours[0]} cannot be checked against a model of any architecture. Give --target of your own."
        )
    given = {name: value for name, value in options.items() if value is not None}
    stray = [name for name in given if name not in ("preset", "checkpoint", "text")]
    stray += ["save_failure"] * saves_failure + ["dropout above 0"] * bool(settings.dropout)
    stray += ["dtype float8"] * (settings.dtype == "float8")
    if stray:
        raise InputError(
            f"--{stray[0].replace('_', '-')} does not apply to a model of any architecture. Leave it out."
        )
    return GenericWorkload(_source(lineup, inputs, **given), settings)


def is_generic(
    pool: Pool, lineup: Lineup, settings: Settings, inputs: Any, checkpoint: Any, config: Any = None
) -> bool:
    reference = lineup.reference
    if reference is None or reference.built_in or reference.is_file:
        return False
    if inputs is not None or _has_stock_model(lineup) or _is_beyond_the_oracle(checkpoint, config):
        return True
    job = Job(settings, recorder=__name__, keep_worker=True)
    outcome = pool.submit(reference, {}, job, _IMPORT_SECONDS, quiet=True).result()
    if isinstance(outcome, RunFailure):
        raise reference_failed(reference, outcome)
    return not outcome.header.details["takes_config"]


def record(target: Target, _: object, job: Job, writer: TraceWriter, header: Header) -> None:
    """In the reference's own process, which alone imports its file."""
    header.details["takes_config"] = takes_config(user_function(target))


def _source(
    lineup: Lineup, inputs: Any, preset: str = "tiny", checkpoint: Any = None, text: Any = None
) -> Source:
    source = Source("inputs made from its signature", config=preset_named(preset).config().to_dict())
    if text is not None and (checkpoint is None or inputs is not None):
        raise InputError(
            "--text needs the tokenizer of a --checkpoint, and replaces --inputs. Give one of them."
        )
    if checkpoint is not None:
        location = locate(checkpoint)
        if not (config := _config_of(location)):
            raise InputError(f"{location.name}: has no {_CONFIG}. Give a folder that save_pretrained wrote.")
        if _has_stock_model(lineup):
            location.weights_file()  # Downloads it.
        if lineup.reference and lineup.reference.name != HUGGING_FACE:
            notify(f"{location.name}: its weights are not used. The reference's function gives its own.")
        source = replace(source, checkpoint=str(Path(str(location.find(_CONFIG))).parent))
        if inputs is None and (encoded := _encoded(location, config, text)):
            return replace(source, name=f"{location.name} on text", inputs=encoded)
    if inputs is None:
        return source
    if not isinstance(inputs, str | os.PathLike):
        return replace(
            source, name="the given inputs", inputs=as_inputs(inputs() if callable(inputs) else inputs)
        )
    if Target(name := os.fspath(inputs)).runtime == "user_model":
        return replace(source, name=name, function=Target.of(name).name)
    return replace(source, name=name, inputs=as_inputs(_read_arrays(name)))


def _has_stock_model(lineup: Lineup) -> bool:
    return any(item.name == HUGGING_FACE for item in lineup.everyone)


def _is_beyond_the_oracle(checkpoint: Any, config: Any) -> bool:
    """A `config` that is given takes the place of the checkpoint's."""
    if checkpoint is None or config is not None:
        return False
    return _config_of(locate(checkpoint)).get("model_type") not in (None, "", *FAMILIES)


def _config_of(location: Location) -> dict[str, Any]:
    file = location.find(_CONFIG)
    return {} if file is None else read_json_object(file)


def _encoded(location: Location, config: Mapping[str, Any], text: Any) -> dict[str, np.ndarray]:
    if (tokenizer := load_tokenizer(location)) is None:
        if text is not None:
            raise InputError(f"{location.name}: has no tokenizer for {text}. Give a whole model, or no text.")
        return {}
    origin = BUILT_IN_TEXT if text is None else text
    longest = min(config.get("max_position_embeddings") or config.get("n_positions") or 512, 512)
    ids, mask = encode(
        tokenizer, read_lines(origin), longest - 2, config.get("pad_token_id") or 0, str(origin)
    )
    return {IDS: ids, MASK: mask.astype(np.int64)}


def _read_arrays(path: str) -> dict[str, np.ndarray]:
    require_file(path)
    try:
        loaded = np.load(path, allow_pickle=False)
        return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # NumPy, zipfile and zlib each have their own.
        raise InputError(
            f"{path}: is damaged, or is no file of arrays ({first_line(error)}). Write it with numpy.savez."
        ) from error
