"""The harness: does a BERT encoder compute what it should, and if not, where and why not?"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Report", "assert_parity", "check"]

if TYPE_CHECKING:
    from bert_parity.parity.api import Report, assert_parity, check


def __getattr__(name: str) -> Any:
    # Imported on use: every pytest run in the environment loads our plugin, and so this file.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.api"), name)
