"""Known sums for `doctor`. Each part is examined in a process of its own, which may crash."""

import json
import shutil
import zlib  # noqa: F401  Paddle 2.6.2 breaks it for the whole process unless it is loaded first.
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bert_parity.fixtures.core.errors import first_line
from bert_parity.fixtures.model.precision import PRECISIONS
from bert_parity.kernels.backends import backend_name, cuda_problem, use_backend
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.ops.linear import linear
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.runners.framework import Framework, framework_module
from bert_parity.parity.runners.spec import CannotRun

OK, ABSENT, BROKEN = "ok", "absent", "BROKEN"
MARK = "bert-parity doctor: "  # Before each result, among whatever a framework prints.

# Small whole numbers, so that every sum is exact in every dtype.
_LEFT = np.arange(64 * 64).reshape(64, 64) % 5 - 2
_RIGHT = np.arange(64 * 64).reshape(64, 64) % 3 - 1

_FITTING_BUILD = "install a build of {} that was made for this card and driver"


class Health(NamedTuple):
    part: str
    status: str
    detail: str
    remedy: str = ""


def main(part: str) -> None:
    for result in _kernels() if part == "kernels" else _framework(part):
        print(f"\n{MARK}{json.dumps(result)}")


def _framework(name: str) -> Iterator[Health]:
    try:
        module = framework_module(name)
    except CannotRun as error:
        missing = isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == name
        yield Health(name, ABSENT if missing else BROKEN, str(error), f"pip install 'bert-parity[{name}]'")
        return
    yield _own_kernels(module.Adapter("cpu"), f"reinstall {name}")
    if name == "paddle" and (problem := module.static_problem()):
        yield Health("paddle static graphs", ABSENT, problem, "pip install --upgrade paddlepaddle")
    if (on_gpu := module.Adapter("auto")).on_gpu:
        yield _own_kernels(
            on_gpu, f"{_FITTING_BUILD.format(name)}; until then only the fused targets can use it"
        )
    elif shutil.which("nvidia-smi"):
        detail = "this build cannot use the GPU; its fused targets are staged through the CUDA kernels"
        yield Health(f"{name} on cuda", ABSENT, detail, _FITTING_BUILD.format(name))


def _own_kernels(framework: Framework, remedy: str) -> Health:
    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return framework.array(framework.tensor(left) @ framework.tensor(right))

    with framework.prepared(0):
        version, device, _ = framework.describe()
        dtypes = ["float32", *(dtype for dtype in list(PRECISIONS)[1:] if _supports(framework, dtype))]
        part = f"{framework.name} on {'cuda' if framework.on_gpu else 'cpu'}"
        return _known_sum(
            part, f"{version}, {device}" if framework.on_gpu else version, product, dtypes, remedy
        )


def _supports(framework: Framework, dtype: str) -> bool:
    try:
        framework.require_own_kernels(dtype)
    except CannotRun:
        return False
    return True


def _kernels() -> Iterator[Health]:
    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        context = Context()
        return context.download(linear(context, Buffer.of(left), Buffer.of(right), transposed=True)[0])

    with use_backend("auto"):
        yield _known_sum(
            "kernels on numpy", f"NumPy {np.__version__}", product, list(PRECISIONS), "reinstall NumPy"
        )
    if problem := cuda_problem():
        has_card = shutil.which("nvidia-smi")
        remedy = "install the CuPy for the CUDA version that nvidia-smi shows" if has_card else ""
        yield Health("kernels on cuda", ABSENT, problem if has_card else "no NVIDIA driver was found", remedy)
        return
    import cupy

    runtime, seen = cupy.cuda.runtime, set()
    card = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
    detail = f"{card}, CuPy {cupy.__version__}, driver for CUDA {runtime.driverGetVersion() // 1000}"
    for choice in ("cuda", "cuda-portable"):
        with use_backend(choice):
            if (name := backend_name(0)) not in seen:
                seen.add(name)
                yield _known_sum(
                    f"kernels on {name}",
                    detail,
                    product,
                    list(PRECISIONS),
                    "update the driver, CuPy and NVRTC",
                )


def _known_sum(
    part: str,
    detail: str,
    product: Callable[[np.ndarray, np.ndarray], np.ndarray],
    dtypes: list[str],
    remedy: str,
) -> Health:
    for dtype in dtypes:
        try:
            found = product(cast(_LEFT, dtype), cast(_RIGHT, dtype))
        except Exception as error:
            return Health(
                part, BROKEN, f"{detail}; a known sum fails in {dtype}: {first_line(error)}", remedy
            )
        if not np.array_equal(found.astype(np.float64), _LEFT @ _RIGHT):
            return Health(part, BROKEN, f"{detail}; a known sum is wrong in {dtype}", remedy)
    return Health(part, OK, f"{detail}; a known sum is right in {', '.join(dtypes)}")
