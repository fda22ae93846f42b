"""The tensors that a model is handed: their layout in memory, and whether they come back unchanged."""

import numpy as np

from bert_parity.parity.runners.framework import Framework, Tensor
from bert_parity.parity.runners.run import Run


def given_tensor(framework: Framework, run: Run, name: str, array: np.ndarray) -> Tensor:
    """`array` in the scenario's layout. `name` is what a report calls it, if the model changes it."""
    if run.scenario.call.layout == "expanded" and array.ndim > 1 and (array == array[:1]).all():
        tensor = framework.expanded(framework.tensor(array[:1]), array.shape)
    else:
        tensor = viewed(
            framework, run.scenario.call.layout, framework.tensor(stored(run.scenario.call.layout, array))
        )
    watch(framework, run, name, tensor)
    return tensor


def stored(layout: str, array: np.ndarray) -> np.ndarray:
    """The memory of which `viewed` gives `array`."""
    if layout == "transposed":
        return np.ascontiguousarray(array.transpose(_swap(array.ndim)))
    if layout == "sliced":  # Rows with gaps between them, and a start that is not aligned.
        return np.concatenate([array[..., -1:], array, array[..., ::-1]], axis=-1)
    return array


def viewed(framework: Framework, layout: str, memory: Tensor) -> Tensor:
    """Of a tensor or of an array."""
    if layout == "transposed":
        axes = _swap(len(memory.shape))
        return memory.transpose(axes) if isinstance(memory, np.ndarray) else framework.permuted(memory, axes)
    return memory[..., 1 : memory.shape[-1] // 2 + 1] if layout == "sliced" else memory


def watch(framework: Framework, run: Run, name: str, tensor: Tensor) -> None:
    if run.scenario.call.watched:
        before = framework.array(tensor).tobytes()
        run.watched.append((name, lambda: framework.array(tensor).tobytes() != before))


def _swap(dimensions: int) -> list[int]:
    """The axes, with the batch's and the sequence's exchanged."""
    axes, sequence = list(range(dimensions)), 1 if dimensions == 3 else -1
    axes[0], axes[sequence] = axes[sequence], axes[0]
    return axes
