"""With an integer mask the outer layers unpad and pad by themselves. An additive mask takes separate ops."""

import pytest
import torch


def additive(mask):
    return (1 - mask) * -10000.0


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("compute_dtype", [None, "float16"])
def test_both_ways_give_the_same_bits(build, batch, step, same, device, layers, checkpoint, compute_dtype):
    encoder, (hidden, mask, gradient) = build(0.1, num_hidden_layers=layers).to(device), batch(device)
    encoder.compute_dtype = compute_dtype
    options = {"dropout_key": 5, "checkpoint_activations": checkpoint}
    # A device scripts a shape's launches once it comes again, so the first mask returns after other ones.
    for keep in (mask, mask, torch.ones_like(mask), torch.ones_like(mask), mask.flip(0), mask):
        separate = None if keep.all() else additive(keep)
        same(
            step(encoder, hidden, keep, gradient, **options),
            step(encoder, hidden, separate, gradient, **options),
        )


@pytest.mark.parametrize("compiled", [(0,), (2,), (0, 1, 2)])
def test_layers_compiled_one_by_one(build, batch, step, close, compiled):
    encoder, tensors = build(num_hidden_layers=3), batch()
    expected = step(encoder, *tensors)
    torch.compiler.reset()
    for index in compiled:
        encoder.layer[index].compile(fullgraph=True, backend="aot_eager")
    for actual, wanted in zip(step(encoder, *tensors), expected, strict=True):
        close(actual, wanted)
