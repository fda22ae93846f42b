"""Opening a shipped file, whatever its format."""

import functools
import importlib
from pathlib import Path
from typing import NamedTuple

from bert_parity.fixtures.core.errors import InputError, first_line, require_file
from bert_parity.parity.runners.shipped.program import Graph


class Format(NamedTuple):
    """`module` has a `load(path)`. `packages` are what it imports, and `extra` is what installs them."""

    title: str
    module: str
    packages: tuple[str, ...]
    extra: str


_PADDLE = Format("a Paddle inference model", "paddle_graph", ("paddle",), "paddle")
FORMATS = {
    ".onnx": Format("an ONNX model", "onnx_graph", ("onnxruntime", "onnx"), "onnx"),
    ".pt2": Format("a torch.export program", "torch_graph", ("torch",), "torch"),
    ".json": _PADDLE,
    ".pdmodel": _PADDLE,
}


def load(name: str) -> Graph:
    require_file(name)
    return _load(Path(name))


@functools.lru_cache(maxsize=1)  # A target's process opens one file, for several jobs.
def _load(path: Path) -> Graph:
    kind = FORMATS[path.suffix.lower()]
    for package in kind.packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise InputError(
                f"{path}: {kind.title} needs {package} ({first_line(error)}). "
                f"Install it with: pip install 'bert-parity[{kind.extra}]'"
            ) from error
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise InputError(f"{path}: is a Git LFS pointer, not the model. Run `git lfs pull`.")
    try:
        return importlib.import_module(f"{__package__}.{kind.module}").load(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each runtime has exceptions of its own.
        raise InputError(
            f"{path}: is damaged, or is not {kind.title} ({first_line(error)}). Export or download it again."
        ) from error
