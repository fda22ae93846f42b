"""Which of the target's outputs is which of the reference's."""

from collections.abc import Mapping

import numpy as np

from bert_parity.parity.core.comparison import relative_error


def pair_outputs(ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The reference's name for each of the target's outputs that has one: by name, else by shape and order.

    Values decide only where one model returns more tensors of a shape. Elsewhere they would forgive a swap.
    """
    paired = {name: name for name in ours if name in theirs and not name[-1].isdecimal() and "." in name}
    for shape in dict.fromkeys(array.squeeze().shape for array in ours.values()):
        left = [name for name in ours if name not in paired and ours[name].squeeze().shape == shape]
        right = [
            name for name in theirs if name not in paired.values() and theirs[name].squeeze().shape == shape
        ]
        if len(left) == len(right):
            paired |= zip(left, right, strict=True)
            continue
        gaps = [(relative_error(ours[own], theirs[name]), own, name) for own in left for name in right]
        for _, own, name in sorted(gaps, key=lambda gap: gap[0]):
            if own not in paired and name not in paired.values():
                paired[own] = name
    # An output in the place of one that has no partner either is that one, in the wrong shape.
    for own, name in zip(ours, theirs, strict=False):
        placed = own == name or own[-1].isdecimal() or name[-1].isdecimal() or not paired
        if placed and own not in paired and name not in paired.values():
            paired[own] = name
    return {name: paired[name] for name in ours if name in paired}
