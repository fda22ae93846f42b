"""The harness: does a BERT encoder compute what it should, and if not, where and why not?"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Report", "assert_parity", "check"]

if TYPE_CHECKING:
    from bert_parity.parity.api import assert_parity, check
    from bert_parity.parity.core.results import Report

_HOMES = {"Report": "results", "assert_parity": "api", "check": "api"}


def __getattr__(name: str) -> Any:
    # Imported on use: every pytest run in the environment loads our plugin, and so this file.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
