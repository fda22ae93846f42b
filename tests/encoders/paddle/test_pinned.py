"""A GPU `DataLoader` yields tensors in pinned memory. A CPU build has none, so these are stand-ins."""

from unittest import mock

import paddle
import pytest

from bert_parity.encoders.paddle import memory

pytestmark = pytest.mark.paddle


def stand_in(pointer, card=None):
    tensor = mock.Mock(spec=paddle.Tensor, shape=[2, 3], dtype=paddle.int64)
    tensor.data_ptr.return_value = pointer
    tensor.place.is_cpu_place.return_value = False
    tensor.place.is_cuda_pinned_place.return_value = card is None
    tensor.place.is_gpu_place.return_value = card is not None
    tensor.place.gpu_device_id.return_value = card
    return tensor


@pytest.mark.parametrize("card", [None, 0, 1])
def test_a_pinned_tensor_is_read_on_the_current_device(monkeypatch, card):
    monkeypatch.setattr(memory, "current_device", lambda: card)
    monkeypatch.setattr(memory, "place_of", lambda device: device)
    pinned = stand_in(64)
    pinned._copy_to.side_effect = lambda place, blocking: stand_in(128, place)
    buffer = memory.buffer_of(pinned)
    assert (buffer.device, buffer.pointer) == (card, 64 if card is None else 128)
    assert buffer.owner.data_ptr() == buffer.pointer
