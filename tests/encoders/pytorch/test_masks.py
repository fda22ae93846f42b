import pytest
import torch

FORMS = {
    "bool": lambda mask: mask.bool(),
    **{
        name: lambda mask, name=name: mask.to(getattr(torch, name))
        for name in ("uint8", "int8", "int16", "int64")
    },
    **{name: lambda mask, name=name: mask.to(getattr(torch, name)) for name in ("uint32", "half", "double")},
    "four dimensions": lambda mask: mask[:, None, None, :],
    "additive": lambda mask: (1 - mask) * -10000.0,
    "additive bfloat16": lambda mask: ((1 - mask) * -10000.0).bfloat16()[:, None, None, :],
    "additive minimum": lambda mask: (1 - mask.double()) * torch.finfo(torch.float64).min,
    "additive infinite": lambda mask: torch.where(mask == 1, 0.0, -torch.inf).half(),
    "strided": lambda mask: mask.repeat_interleave(2, 1)[:, None, None, ::2],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_mask_gives_the_same_bits(build, batch, step, same, device, form):
    encoder, (hidden, mask, gradient) = build().to(device), batch(device)
    same(
        step(encoder, hidden, FORMS[form](mask.cpu()).to(device), gradient),
        step(encoder, hidden, mask, gradient),
    )


def test_no_mask_keeps_every_token(build, batch, step, same):
    encoder, (hidden, mask, gradient) = build(), batch()
    same(
        step(encoder, hidden, None, gradient), step(encoder, hidden, torch.ones_like(mask).float(), gradient)
    )


def test_a_soft_mask_is_added_to_the_scores(build, batch, step, reference, close, device):
    encoder, (hidden, mask, gradient) = build().to(device), batch(device)
    soft = (1 - mask) * -1.5
    expected = reference(encoder, hidden, torch.ones_like(mask), gradient, additive=soft)
    for actual, wanted in zip(step(encoder, hidden, soft, gradient), expected, strict=True):
        close(actual, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mask: mask * 0.0, "ambiguous"),
        (lambda mask: mask * 0.5, "neither"),
        (lambda mask: (mask - 1) / mask * torch.inf, "neither"),
        (lambda mask: mask * 2, "other than 0 and 1"),
        (lambda mask: (mask - 1) * 10000, "other than 0 and 1"),
        (lambda mask: mask[:, :5], r"expected \[4, 7\]"),
        (lambda mask: mask.T, r"expected \[4, 7\]"),
        (lambda mask: mask[0], r"expected \[4, 7\]"),
        (lambda mask: mask[:, None, None, :].expand(4, 1, 7, 7), r"expected \[4, 7\]"),
    ],
)
def test_an_unclear_mask_is_refused(build, batch, device, change, message):
    hidden, mask, _ = batch(device)
    with pytest.raises(ValueError, match=message):
        build().to(device)(hidden, change(mask))


def test_a_numpy_mask_is_refused_as_that(build, batch):
    hidden, mask, _ = batch()
    with pytest.raises(TypeError, match=r"torch\.Tensor"):
        build()(hidden, mask.numpy(), False)


def test_a_mask_that_wants_a_gradient_is_refused(build, batch):
    hidden, mask, gradient = batch()
    output = build(unpad=False)(hidden, (mask - 1.0).requires_grad_())[-1]
    with pytest.raises(ValueError, match="detach"):
        output.backward(gradient)
