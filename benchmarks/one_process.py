"""Our layer's training step in a process with one framework. `processes.py` runs it, and reads its JSON.

python -m benchmarks.one_process torch|paddle FIXTURE RESULTS.npz DROPOUT_KEY
"""

from __future__ import annotations

import json
import sys
import time
import zlib  # noqa: F401  (Paddle 2.6.2 corrupts it if it comes first)
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bert_parity.fixtures import Fixture, load_fixture, match_parameters
from bert_parity.kernels.cuda.launch import runtime

SAMPLES, CALLS = 9, 30


class Harness(NamedTuple):
    step: Callable[[], Any]
    """Returns the output and the input's gradient."""
    wait: Callable[[], None]
    to_numpy: Callable[[Any], np.ndarray]


def _packed(fixture: Fixture) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, upstream = (
        array[fixture.mask == 1].astype(np.float16)
        for array in (fixture.hidden_states, fixture.output_gradient)
    )
    return x, upstream, np.cumsum([0, *fixture.lengths]).astype(np.int32)


def _torch(fixture: Fixture, key: int) -> Harness:
    import torch

    from benchmarks.workloads import loaded, training_step
    from bert_parity.encoders.pytorch import BertEncoder

    encoder = loaded(BertEncoder(fixture.config), fixture, "float16")
    x, upstream, offsets = (torch.tensor(array, device="cuda") for array in _packed(fixture))
    inputs = [x.requires_grad_(), *encoder.parameters()]
    step = training_step(lambda: encoder.forward_packed(x, offsets, dropout_key=key)[-1], inputs, upstream)
    return Harness(lambda: step()[:2], torch.cuda.synchronize, lambda tensor: tensor.cpu().numpy())


def _paddle(fixture: Fixture, key: int) -> Harness:
    import paddle

    from bert_parity.encoders.paddle import BertEncoder, memory

    encoder = BertEncoder(fixture.config, dtype="float16")
    parameters = dict(encoder.named_parameters())
    names = match_parameters(
        {name: tuple(p.shape) for name, p in parameters.items()}, fixture.config, "paddle"
    )
    for name, array in names.from_canonical(fixture.weights).items():
        memory.set_parameter(parameters[name], array)
    x, upstream, offsets = map(memory.to_tensor, _packed(fixture))
    x.stop_gradient = False

    def step() -> tuple[Any, Any]:
        for tensor in (x, *parameters.values()):
            tensor.clear_gradient(False)
        output = encoder.forward_packed(x, offsets, dropout_key=key)[-1]
        paddle.autograd.backward([output], [upstream])
        return output, x.grad

    return Harness(step, paddle.device.synchronize, memory.to_numpy)


def _time_loading() -> list[float]:
    """From now on, note the seconds that programs take to compile or come from the cache, and load."""
    spent, load = [], runtime.load_programs

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        load(*arguments)
        spent.append(time.perf_counter() - start)

    runtime.load_programs = timed  # type: ignore[assignment]
    return spent


def main(framework: str, fixture_path: str, results_path: str, key: str) -> None:
    harness = {"torch": _torch, "paddle": _paddle}[framework](load_fixture(fixture_path), int(key))
    loading = _time_loading()
    np.savez(results_path, *map(harness.to_numpy, harness.step()))
    samples = []
    for _ in range(SAMPLES):
        harness.wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            harness.step()
        harness.wait()
        samples.append((time.perf_counter() - start) * 1e3 / CALLS)
    print(json.dumps({"milliseconds": samples[2:], "loading": sum(loading)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
