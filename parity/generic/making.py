"""The check's own batch: the user's inputs as the reference takes them, or inputs made from its signature."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.scenarios import draws
from bert_parity.fixtures.scenarios.lengths import mask_of, uneven_lengths
from bert_parity.parity.core.comparison import differ, root_mean_square
from bert_parity.parity.core.settings import MASK_CONVENTIONS, Settings
from bert_parity.parity.generic.arguments import IDS, MASK, TYPES, role_of
from bert_parity.parity.generic.batch import Batch, is_float
from bert_parity.parity.generic.padding import axes_of, real_elements
from bert_parity.parity.generic.subject import ModuleSubject

_BATCH, _IMAGES, _USUAL_SIDE = 5, 2, 224
_LENGTHS = (23, 11, 7, 3)  # Primes, which no width is. The first that the reference takes is used.
_HIDDEN = ("hidden_states", "hidden", "h", "x", "src", "input", "inputs", "inputs_embeds", "features")
_UNCHANGED = 1e-5  # Of an output's size: more than rounding in float32, and far less than a leak.
_ADVICE = "Give --inputs F.npz or --inputs FILE.py:FUNCTION."


def made_batch(model: ModuleSubject, settings: Settings, image: Sequence[int] | None) -> Batch:
    """`image` is the height and width that a target insists on."""
    error = None
    for batch in _guesses(model, settings.seed, image):
        try:
            return _settled(model, batch, _conventions(batch, settings.mask), settings.seed)
        except Exception as refusal:
            error = error or f"{describe(batch)} ({first_line(refusal)})"
    if error:
        raise InputError(f"It does not run on the inputs that we made for it: {error}. {_ADVICE}")
    raise InputError(
        f"Its signature ({', '.join(model.arguments.names)}) does not say what it takes. {_ADVICE}"
    )


def given_batch(model: ModuleSubject, given: Mapping[str, Any], seed: int) -> Batch:
    places = model.arguments.places(list(given), in_order=False)
    order = [*model.arguments.names, *places.values()]
    named = dict(
        sorted(((places[name], given[name]) for name in given), key=lambda item: order.index(item[0]))
    )
    arrays = {name: value for name, value in named.items() if isinstance(value, np.ndarray)}
    if not arrays or not all(array.size for array in arrays.values()):
        raise InputError("--inputs holds no array, or an empty one. Give a batch.")
    batch = _with_limits(model, Batch(arrays, {name: named[name] for name in named if name not in arrays}))
    leaking = []
    for name, convention, real in _readings(arrays):
        masked = replace(batch, real=real, mask_name=name, convention=convention)
        ids = [
            array[~real] for own, array in arrays.items() if role_of(own) == IDS and array.shape == real.shape
        ]
        masked = replace(masked, pad_id=int(ids[0][0])) if ids and ids[0].size else masked
        with contextlib.suppress(Exception):  # It takes the user's own batch and no other.
            if _hides_padding(model, masked, seed):
                return masked
            leaking.append(replace(masked, ignored=False))
    if leaking:
        return leaking[0]
    first_name, first = next(iter(arrays.items()))
    sequences = (first.ndim, first.dtype.kind) == (2, "i") or (first.ndim == 3 and first_name in _HIDDEN)
    masks = any(role_of(name) == MASK for name in arrays)
    return replace(batch, real=np.ones(first.shape[:2], bool)) if sequences and not masks else batch


def describe(batch: Batch) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in batch.arrays.items())


def _guesses(model: ModuleSubject, seed: int, image: Sequence[int] | None) -> Iterator[Batch]:
    """Each with a mask of no convention yet, if the model takes one."""
    arguments, config = model.arguments, getattr(model.module, "config", None)
    first: str = getattr(model.module, "main_input_name", "")
    first = first if first in arguments.names and not arguments.required else next(iter(arguments.names), "")
    sizes = _with_limits(model, Batch({}))
    if first == "pixel_values" and config is not None:
        side = getattr(config, "image_size", _USUAL_SIDE)
        shape = (_IMAGES, getattr(config, "num_channels", 3), *(image or np.broadcast_to(side, 2).tolist()))
        yield replace(sizes, arrays={first: draws.normal(seed, first, shape)})
    matrices = [slot for slot in model.slots if slot.learned and len(slot.shape) == 2]
    owner = (
        dict(model.framework.modules(model.module))[matrices[0].name.rpartition(".")[0]] if matrices else None
    )
    looks_up = model.framework.table_rows(owner) is not None
    widths = [
        getattr(config, "hidden_size", 0),
        *(slot.shape[0 if slot.transposed else 1] for slot in matrices),
    ]
    widths += [slot.size for slot in model.slots if slot.learned and len(slot.shape) == 1]
    mask_name = arguments.for_role(MASK)
    for length in (length for length in _LENGTHS if length <= sizes.limit):
        real = mask_of(uneven_lengths(_BATCH, seed, length), length) == 1
        values = []
        if sizes.vocabulary > 1 and (
            role_of(first) == IDS or (looks_up and first in ("x", "src", "input", "inputs"))
        ):
            ids = draws.integers(seed, IDS, real.shape, 0, sizes.vocabulary - 1)
            values.append(np.where(real, ids + (ids >= (sizes.pad_id or 0)), sizes.pad_id or 0))
        for width in list(dict.fromkeys(filter(None, widths)))[:4] if first in _HIDDEN else ():
            hidden = draws.normal(seed, first, (*real.shape, width))
            values += [hidden, np.ascontiguousarray(hidden.swapaxes(0, 1))][: 1 + bool(mask_name)]
        for array in values:
            arrays = {first: array} | ({mask_name: real} if mask_name else {})
            yield replace(sizes, arrays=arrays, real=real if mask_name else real | True, mask_name=mask_name)


def _with_limits(model: ModuleSubject, batch: Batch) -> Batch:
    """What the model's config and its embedding tables say of its inputs."""
    config = getattr(model.module, "config", None)
    tables = {
        path: (rows, getattr(module, "padding_idx", None))
        for path, module in model.framework.modules(model.module)
        if (rows := model.framework.table_rows(module))
    }
    positions = {path: table for path, table in tables.items() if "pos" in path or "wpe" in path}
    others = [table for path, table in tables.items() if path not in positions and "rel" not in path]
    # RoBERTa's first position is the one after the padding's.
    limits = [
        rows - (0 if pad is None else pad + 1) for path, (rows, pad) in positions.items() if "rel" not in path
    ]
    limits += [limit] if (limit := getattr(config, "max_position_embeddings", 0) or 0) > 0 else []
    vocabulary, pad = others[0] if others else (0, None)
    vocabulary = getattr(config, "vocab_size", None) or vocabulary
    pad = getattr(config, "pad_token_id", None) or pad or 0
    types = (getattr(config, "type_vocab_size", 2) or 0) if model.arguments.for_role(TYPES) else 0
    return replace(
        batch,
        limit=min(limits, default=batch.limit),
        vocabulary=vocabulary,
        token_types=types,
        pad_id=pad if pad < vocabulary else None,
    )


def _conventions(batch: Batch, chosen: str) -> list[str]:
    likely = "padding" if "key_padding" in (batch.mask_name or "") else "keep"
    return [name for name in dict.fromkeys([chosen, likely, *MASK_CONVENTIONS]) if name != "auto"]


def _settled(model: ModuleSubject, batch: Batch, conventions: list[str], seed: int) -> Batch:
    """In the convention under which the model ignores the padding; failing that, the first that runs."""
    if batch.mask_name is None:
        model.outputs(batch)
        return batch
    running, errors = [], []
    for convention in conventions:
        try:
            if _hides_padding(model, masked := batch.in_convention(convention, model.tested), seed):
                return masked
            running.append(masked)
        except Exception as error:
            errors.append(error)
    if not running:
        raise errors[0]
    return replace(running[0], ignored=False)


def _hides_padding(model: ModuleSubject, batch: Batch, seed: int) -> bool:
    """Whether the outputs' real rows follow the real tokens, and nothing at the padded positions."""
    assert batch.real is not None
    if batch.real.all():  # The user's batch has no padding to try.
        batch = batch.with_tokens(batch.real & (np.arange(batch.real.shape[1]) % 3 < 2), seed, "trying")
    plain, *others = map(model.outputs, (batch, batch.redrawn(seed, True), batch.redrawn(seed, False)))

    def changes(name: str, other: Mapping[str, np.ndarray]) -> bool:
        real = real_elements(plain[name].shape, batch.real)
        before, after = (np.where(real, each[name], 0) for each in (plain, other))
        return not differ(after, before).rms <= _UNCHANGED * root_mean_square(before)

    floats = [name for name, array in plain.items() if is_float(array) and array.size]
    names = [name for name in floats if axes_of(*batch.sighting(plain[name].shape)).tokens] or floats
    leaks, follows = (any(changes(name, other) for name in names) for other in others)
    return follows and not leaks


def _readings(arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[str, str, np.ndarray]]:
    """The ways to read a given array as a mask of padding: its name, the convention, and the real tokens."""
    for name, array in arrays.items():
        flat = array.reshape(len(array), -1) if array.ndim > 1 else array
        if role_of(name) != MASK or array.ndim < 2 or flat.shape[1] != array.shape[-1]:
            continue
        keep = {"b": "keep-bool", "f": "keep-float"}.get(array.dtype.kind, "keep")
        readings = [(keep, flat == 1), ("padding", flat == 0)] if np.isin(flat, (0, 1)).all() else []
        if is_float(array) and ((flat == 0) | (flat < -100)).all():
            readings = [("additive" if array.ndim > 2 else "additive-2d", flat == 0)]
        yield from ((name, convention, real) for convention, real in readings if real.any())
