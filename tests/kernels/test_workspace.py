"""How much scratch memory a stream keeps."""

import weakref
from types import SimpleNamespace

from bert_parity.kernels.workspace import MOST_BYTES, Workspace


class Block:
    def __init__(self, shape):
        (self.size,) = shape


def test_a_workspace_holds_one_block_at_most_and_none_past_its_limit():
    alive, workspace = weakref.WeakSet(), Workspace(0)

    def empty(shape, dtype):
        alive.add(block := Block(shape))
        return block

    def held_for(size):
        with workspace.lend(SimpleNamespace(empty=empty), size) as lent:
            assert lent.size >= size
            return sum(block.size for block in alive)

    assert held_for(3 * 2**23) == held_for(1) == 2**25
    for size in (2**27 + 1, MOST_BYTES + 1):
        assert size <= held_for(size) <= size * 9 / 8
    assert not alive
