"""What attention knows of positions: rotation, and the buckets of a relative bias."""

import math

import numpy as np

from bert_parity.parity.core.arrays import Array, module_of
from bert_parity.parity.oracle.arithmetic import Exact

MAX_DISTANCE = 128  # All distances from here on share the last bucket.


def rotary_angles(positions: Array, size: int, theta: float, dtype: type) -> Array:
    """position * theta^(-2m/d), as [positions, d/2] (Su et al., 2021, equation 15)."""
    exponents = module_of(positions).arange(0, size, 2, dtype=dtype) / dtype(size)
    return positions.astype(dtype)[:, None] * (1 / dtype(theta) ** exponents)


def rotate_halves(x: Array, angles: Array, arithmetic: Exact) -> Array:
    """Turn each pair of features m and m + d/2 by its angle. `x` is [heads, positions, d]."""
    xp, rounded = module_of(x), arithmetic.rounded
    cos, sin = rounded(xp.cos(angles)), rounded(xp.sin(angles))
    first, second = xp.split(x, 2, axis=-1)
    turned = rounded(first * cos) - rounded(second * sin), rounded(second * cos) + rounded(first * sin)
    return rounded(xp.concatenate(turned, axis=-1))


def relative_buckets(offsets: Array, count: int, max_distance: int = MAX_DISTANCE) -> Array:
    """The bucket of each key's position less its query's (Raffel et al., 2020, section 2.1).

    The second half of the buckets is for later keys.
    """
    return distance_buckets(abs(offsets), count // 2, max_distance) + count // 2 * (offsets > 0)


def distance_buckets(distances: Array, count: int, max_distance: int = MAX_DISTANCE) -> Array:
    """Half of the buckets hold one distance each, and the others widen by a constant factor."""
    exact = count // 2
    growth = (max_distance / exact) ** (1 / (count - exact))
    # Less a little, since a start such as 16 is a whole number that rounding may have put just above itself.
    starts = [*range(exact), *(math.ceil(exact * growth**step - 1e-9) for step in range(count - exact))]
    xp = module_of(distances)
    return xp.searchsorted(xp.asarray(np.array(starts)), distances, side="right") - 1
