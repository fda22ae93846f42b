"""What a check will cost: where the oracle runs, how long a target may take, and what would not fit."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.core.memory import require_memory
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.kernels.backends import cuda_problem
from bert_parity.parity.core.dropout_trial import DRAWS, trial_batch
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.trace import FEW_PARAMETERS, SAMPLE

# Below this many operations NumPy finishes before CuPy has compiled its kernels.
_WORTH_A_GPU = 2e10
_DATASET_BYTES = 1500  # What HDF5 adds to each tensor, with a share of its groups.
_SMALLER = "Use a smaller --batch, --max-length or --layers."


def forward_operations(fixture: Fixture) -> float:
    config, lengths = fixture.config, fixture.lengths.astype(np.float64)
    dense = lengths.sum() * (4 * config.hidden_size + 2 * config.intermediate_size)
    return float(2 * config.num_hidden_layers * config.hidden_size * (dense + 2 * (lengths**2).sum()))


def default_timeout(fixture: Fixture) -> float:
    """Time to import a framework on a busy machine, and for all the runs on one slow core."""
    return round(120 + forward_operations(fixture) / 1e8)


def oracle_module(fixture: Fixture, device: str) -> ModuleType:
    """NumPy or CuPy, once it is known that one layer of the oracle fits."""
    config, lengths = fixture.config, fixture.lengths
    rows = int(lengths.sum()) * (30 * config.hidden_size + 7 * config.intermediate_size)
    scores = 6 * config.num_attention_heads * int(lengths.max()) ** 2
    weights = 3 * sum(array.size for array in fixture.layer_weights(0).values())
    needed = 8 * (rows + scores + weights)
    if device != "cpu" and forward_operations(fixture) > _WORTH_A_GPU and not cuda_problem():
        import cupy

        if needed < cupy.cuda.runtime.memGetInfo()[0]:
            return cupy
    require_memory(needed, f"{fixture.source}: the oracle", _SMALLER)
    return np


def disk_needed(
    fixture: Fixture, scenarios: Sequence[Scenario], settings: Settings, fused: int, others: int
) -> int:
    """An upper bound in bytes on what so many fused and other targets put in the temporary folder."""
    config, size = fixture.config, np.dtype(settings.precision.stored).itemsize
    depth, weights = config.num_hidden_layers, sum(array.size for array in fixture.weights.values())
    outer = sum(math.prod(shape) for shape in fixture.architecture.outer_shapes(config).values())
    tokens, states = int(fixture.lengths.sum()), fixture.hidden_states.size
    # One direction of one run: every tensor of every layer.
    inner = (2 + fixture.architecture.is_gated) * config.intermediate_size
    one_way = depth * (size * (tokens * (11 * config.hidden_size + inner) + states) + 32 * _DATASET_BYTES)
    run = 2 * one_way + size * weights
    trace = run + one_way + sum(_scenario_bytes(item, size) for item in scenarios)  # With the probe.
    # Any other target also runs each layer alone, and may be a whole model or have dropout trials.
    other = trace + run + size * (outer + 8 * states) + 4 * min(weights, FEW_PARAMETERS)
    other += 2 * _trial_bytes(fixture, run) if settings.dropout else 0
    inputs = sum(array.nbytes + _DATASET_BYTES for _, array in fixture.arrays())
    models = {id(array): array for item in scenarios for array in item.fixture.weights.values()}
    own = {id(array) for array in fixture.weights.values()}
    inputs += sum(array.nbytes + _DATASET_BYTES for key, array in models.items() if key not in own)
    inputs += sum(3 * item.fixture.hidden_states.nbytes + 8 * _DATASET_BYTES for item in scenarios)
    feeds = 2 * depth * (size * states + 2 * _DATASET_BYTES) if others else 0
    return inputs + feeds + fused * trace + others * other


def require_disk(needed: int, folder: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The traces need {needed / 2**30:,.1f} GiB, and {folder.parent} has {free / 2**30:,.1f} free. "
            f"Set TMPDIR to a larger disk. {_SMALLER}"
        )


def _scenario_bytes(scenario: Scenario, size: int) -> int:
    """Its results, and a sample of each parameter's gradient."""
    weights = scenario.fixture.weights.values() if scenario.backward else ()
    samples = sum(size * min(array.size, SAMPLE) + _DATASET_BYTES for array in weights)
    return samples + 5 * size * scenario.fixture.hidden_states.size + 16 * _DATASET_BYTES


def _trial_bytes(fixture: Fixture, run: int) -> int:
    """Two observed calls with their masks, and the outputs of the others."""
    config, batch = fixture.config, trial_batch(fixture)
    widths = (
        config.num_attention_heads * batch.mask.shape[1] + 2 * config.hidden_size + config.intermediate_size
    )
    masks = 2 * config.num_hidden_layers * batch.mask.size * widths
    draw = 3 * batch.hidden_states.nbytes + 8 * config.num_hidden_layers * _DATASET_BYTES
    return 2 * (run + masks) + DRAWS * draw
