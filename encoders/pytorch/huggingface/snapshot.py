"""Remembering what an inspection of some modules found, for as long as nothing that it read has changed.

A model is inspected before every call, and walking its few hundred modules takes longer than a small batch
takes on a GPU. So an inspection reads through a `Snapshot`, which files each value in flat lists. Comparing
those with the present runs no Python loop.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMORY = "_fusion_memory"

_hook_tables_of = itemgetter(*HOOK_TABLES)
_Report = TypeVar("_Report")


def contents_of(tensor: Any) -> Any:
    """What changes when a small buffer is written to.

    A write through `.data` leaves the version as it was. Only the values show it, and those on a card cannot
    be read without waiting.
    """
    if type(tensor) is not torch.Tensor:
        return True
    version = tensor.is_inference() or tensor._version
    return id(tensor), tensor.data_ptr(), version, tensor.is_cpu and tensor.tolist()


class Reader:
    """Reads and remembers nothing. That serves under `torch.compile`, which guards what is read itself."""

    def visit(self, module: Any) -> None:
        """Depend on the module's class, its children, its hooks and its number of attributes."""

    def value(self, owner: Any, name: str) -> Any:
        """An attribute that lies in the owner's `__dict__`, or None."""
        return getattr(owner, name, None)

    def buffer(self, module: Any, name: str) -> Any:
        """A tensor that is not a parameter, or None. What it holds is depended on."""
        return getattr(module, name, None)

    def is_absent(self, module: Any, name: str) -> bool:
        """Whether the module has None in the place of this parameter."""
        return name in module._parameters and module._parameters[name] is None and name not in vars(module)

    def depend_on_entry(self, table: dict[str, Any], key: str) -> None:
        """Depend on what the table holds under this key, or on its holding nothing."""

    def depend_on_contents(self, container: Any) -> None:
        """Depend on all that a list or a dict holds."""

    def depend_on_code(self, owner: Any, names: tuple[str, ...]) -> None:
        """Depend on these functions of a class or a Python module."""

    def judge_class(self, cls: type, judge: Callable[[Reader, type], str | None]) -> str | None:
        """`judge(self, cls)`, which need not be asked twice."""
        return judge(self, cls)


class Snapshot(Reader):
    """It lives on `root`, and so holds no reference to that: a cycle would delay freeing the model."""

    def __init__(self, root: nn.Module) -> None:
        self._root = weakref.ref(root)
        self._root_keys: list[str] = ["_modules", *HOOK_TABLES]
        self._modules: list[nn.Module] = []
        self._entries: dict[tuple[int, str], dict[str, Any]] = {}
        self._containers: list[Any] = []
        self._buffers: list[tuple[dict[str, Any], str, Any]] = []
        self._code_owners: list[Any] = []
        self._code_names: list[str] = []
        self._verdicts: dict[type, str | None] = {}

    def visit(self, module: Any) -> None:
        if module is not self._root():
            self._modules.append(module)
            if isinstance(module, nn.ModuleList):  # deleting an item gives it a new table of children
                self.depend_on_entry(vars(module), "_modules")

    def value(self, owner: Any, name: str) -> Any:
        if owner is self._root():
            self._root_keys.append(name)
        else:
            self.depend_on_entry(vars(owner), name)
        return getattr(owner, name, None)

    def buffer(self, module: Any, name: str) -> Any:
        found = getattr(module, name, None)
        self._buffers.append((vars(module) if name in vars(module) else module._buffers, name, found))
        return found

    def is_absent(self, module: Any, name: str) -> bool:
        if absent := super().is_absent(module, name):
            self.depend_on_entry(module._parameters, name)
        return absent

    def depend_on_entry(self, table: dict[str, Any], key: str) -> None:
        self._entries[id(table), key] = table

    def depend_on_contents(self, container: Any) -> None:
        self._containers.append(container)

    def depend_on_code(self, owner: Any, names: tuple[str, ...]) -> None:
        if owner not in self._code_owners:
            present = [name for name in names if hasattr(owner, name)]
            self._code_owners += [owner] * len(present)
            self._code_names += present

    def judge_class(self, cls: type, judge: Callable[[Reader, type], str | None]) -> str | None:
        if cls not in self._verdicts:
            self._verdicts[cls] = judge(self, cls)
        return self._verdicts[cls]

    def seal(self, root: nn.Module) -> None:
        """Take the values, once the inspection has said which they are."""
        self._tables, self._keys = list(self._entries.values()), [key for _, key in self._entries]
        self._attributes = [vars(module) for module in self._modules]
        self._hooks_registered = RemovableHandle.next_id
        self._hook_tables = self._current_hook_tables()
        hook_tables = [*_hook_tables_of(vars(root)), *self._hook_tables]
        self._empty = [table for table in hook_tables if not table]
        self._filled = [
            table for table in (*hook_tables, root._modules, *(m._modules for m in self._modules)) if table
        ]
        self._copies: list[Any] = [
            *(dict(table) for table in self._filled),
            *map(copy.copy, self._containers),
        ]
        self._filled += self._containers
        self._state = self._current_state(root)

    def _current_hook_tables(self) -> list[dict[int, Any]]:
        return list(chain.from_iterable(map(_hook_tables_of, self._attributes)))

    def _current_state(self, root: nn.Module) -> tuple[Any, ...]:
        own = vars(root)
        return (
            type(root),
            len(own),
            list(map(own.get, self._root_keys)),
            list(map(type, self._modules)),
            list(map(len, self._attributes)),
            list(map(dict.get, self._tables, self._keys)),
            list(map(getattr, self._code_owners, self._code_names)),
            [table.get(name) is seen and contents_of(seen) for table, name, seen in self._buffers],
        )

    def holds(self, root: nn.Module) -> bool:
        if root is not self._root() or any(self._empty) or self._filled != self._copies:
            return False
        # Code that clears hooks often replaces their table. A hook put into the new one moves this counter.
        if self._hooks_registered != RemovableHandle.next_id:
            self._hooks_registered = RemovableHandle.next_id
            if self._current_hook_tables() != self._hook_tables:
                return False
        return self._current_state(root) == self._state


class Memory:
    """What a fused module keeps between calls. A copy or a pickle of the module starts with none."""

    class DefaultIds(NamedTuple):
        buffers: list[Any]
        """Kept so that no other tensor takes their identity."""
        state: list[Any]
        is_stock: bool

    def __init__(self) -> None:
        self.inspection: tuple[Snapshot, Any] | None = None
        self.notices: set[str] = set()
        self.altering_hooks: dict[tuple[Any, ...], str] = {}
        """The obstacle that each set of hooks has turned out to be."""
        self.head: weakref.ref[nn.Module] | None = None
        """The model that holds this base model."""
        self.default_ids: Memory.DefaultIds | None = None
        """What the embeddings' buffers were last found to hold."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def memory_of(module: nn.Module) -> Memory:
    attributes = vars(module)
    if attributes.get(MEMORY) is None:
        attributes[MEMORY] = Memory()
    return attributes[MEMORY]


def inspected(module: nn.Module, inspect: Callable[[Reader, Any], _Report]) -> _Report:
    """`inspect(reader, module)`, or what it last gave. The result must not refer to `module`."""
    # `DataParallel` makes new replicas for every call, and they share their original's memory.
    if torch.compiler.is_compiling() or "_is_replica" in vars(module):
        return inspect(Reader(), module)
    memory = memory_of(module)
    last = memory.inspection
    if last is None or not last[0].holds(module):
        snapshot = Snapshot(module)
        report = inspect(snapshot, module)
        snapshot.seal(module)
        memory.inspection = last = snapshot, report
    return last[1]
