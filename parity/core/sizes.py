"""What a check will cost: where the oracle runs, how long a target may take, and what would not fit."""

import shutil
from pathlib import Path
from types import ModuleType

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.core.memory import require_memory
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.kernels.backends import cuda_problem

# Below this many operations NumPy finishes before CuPy has compiled its kernels.
_WORTH_A_GPU = 2e10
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


def require_disk(fixture: Fixture, dtype: str, targets: int, folder: Path) -> None:
    config, weights = fixture.config, sum(array.size for array in fixture.weights.values())
    rows = int(fixture.lengths.sum()) * (18 * config.hidden_size + 3 * config.intermediate_size)
    needed = targets * np.dtype(dtype).itemsize * (config.num_hidden_layers * rows + weights)
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The traces need {needed / 2**30:,.1f} GiB, and {folder.parent} has {free / 2**30:,.1f} free. "
            f"Set TMPDIR to a larger disk. {_SMALLER}"
        )
