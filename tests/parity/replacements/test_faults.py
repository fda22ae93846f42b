"""Planted faults fail the verdict, in float16, where rounding hides the most."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from bert_parity.encoders.compat import apex_fused, apex_plain, decoder_fused  # noqa: E402
from bert_parity.encoders.compat.decoder_weights import NAMES  # noqa: E402
from bert_parity.encoders.pytorch import EncdecMultiheadAttn, SelfMultiheadAttn, multi_head_attention  # noqa: E402
from bert_parity.encoders.pytorch.decoder import CustomDecoder  # noqa: E402
from bert_parity.parity.replacements.apex import EncdecAttention, SelfAttention  # noqa: E402
from bert_parity.parity.replacements.ascend import NpuAttention  # noqa: E402
from bert_parity.parity.replacements.decoder import Decoder  # noqa: E402

DECODER = Decoder(2, 6, 2, 16, layers=2, steps=3)


@pytest.fixture
def first_failure(check):
    def run(subject, target, **settings):
        outcome = check(subject, target, dtype="float16", **settings)
        assert outcome.exit_status == 1, outcome.targets[0].reason
        key = outcome.targets[0].divergence.key
        return f"{key.direction} {key.name}"

    return run


def decoder_with(edit_weights=lambda w: None, edit_call=lambda *arguments: arguments):
    def build(layers, heads, size, weights, is_fp16):
        edited = SimpleNamespace(w=[[torch.clone(tensor) for tensor in layer] for layer in weights.w])
        edit_weights(edited.w)
        decoder = CustomDecoder(layers, heads, size, edited, is_fp16)
        return lambda *arguments: decoder(*edit_call(*arguments))

    return build


def test_faithful_stand_ins_pass(passes):
    passes(DECODER, decoder_with(), dtype="float16")
    passes(SelfAttention(norm_add=True), SelfMultiheadAttn, dtype="float16", dropout=0.1)
    passes(NpuAttention(), npu_with(lambda arguments: None), dtype="float16", dropout=0.5)


@pytest.mark.parametrize("name", NAMES)
def test_each_decoder_weight_is_seen(first_failure, name):
    def edit(w):
        tensor = w[1][NAMES.index(name)]
        if tensor.ndim == 1:
            tensor.fill_(name.endswith("gain"))
        else:
            tensor.copy_(tensor.T.clone().reshape(tensor.shape))

    found = first_failure(DECODER, decoder_with(edit))
    assert found.endswith("_keys") == name.endswith("key_bias")  # softmax hides those from every output


@pytest.mark.parametrize(
    ("edit", "where"),
    [
        (lambda x, memory, lengths, *caches: (x, memory, lengths.max().expand(2), *caches), "free.0"),
        (lambda x, memory, lengths, *caches: (x, memory, lengths - 1, *caches), "free.0"),
        (lambda *given: (*given[:3], given[3][:, :, -1:], given[4]), "free.2"),
        (lambda *given: (*given[:3], given[3].flip(1), given[4]), "free.1"),
    ],
    ids=["lengths ignored", "lengths off by one", "steps forgotten", "keys and values swapped"],
)
def test_decoder_cache_faults(check, edit, where):
    result = check(DECODER, decoder_with(edit_call=edit), dtype="float16").targets[0]
    assert (result.status, result.divergence.key.name) == ("failed", where)


def test_a_wrong_eps_is_seen(first_failure, monkeypatch):
    monkeypatch.setattr(decoder_fused, "EPS", 1e-5)
    monkeypatch.setattr(apex_fused, "EPS", 1e-6)
    assert first_failure(DECODER, "torch-fused") == "forward fresh.0"
    assert first_failure(SelfAttention(norm_add=True), "torch-fused") == "forward faint.output"


def test_rows_that_are_not_interleaved_are_seen(first_failure):
    class Stacked(SelfMultiheadAttn):
        def forward(self, query, key, value, key_padding_mask, is_training):
            weights = self.in_proj_weight, self.in_proj_bias, None, None, False, 0.0
            sizes, out = (self.embed_dim, self.num_heads), (self.out_proj_weight, self.out_proj_bias)
            attend = torch.nn.functional.multi_head_attention_forward
            return attend(query, key, value, *sizes, *weights, *out, key_padding_mask=key_padding_mask)

    assert first_failure(SelfAttention(), Stacked) == "forward output"


def test_a_lost_gradient_is_seen(first_failure):
    class Detached(EncdecMultiheadAttn):
        def forward(self, query, key, value, **options):
            return super().forward(query, key.detach(), value, **options)

    assert first_failure(EncdecAttention(), Detached) == "backward key"


def test_an_impl_that_draws_more_from_the_generator_is_seen(check, monkeypatch):
    attend = apex_plain.attend
    monkeypatch.setattr(apex_plain, "attend", lambda *arguments: (torch.rand(1), attend(*arguments))[1])
    outcome = check(SelfAttention(), "torch-fused", "torch-stock", dropout=0.1)
    assert outcome.exit_status == 1
    assert [item.key.name for item in outcome.pairs[0].comparisons if not item.passed] == ["generator"]


def npu_with(edit):
    def attention(*arguments, **options):
        edited = list(arguments)
        edit(edited)
        return multi_head_attention(*edited, **options)

    return attention


@pytest.mark.parametrize(
    ("position", "replacement", "where"),
    [
        (2, lambda given: given[1], "forward y"),
        (6, lambda given: given[6][:, :1], "forward y"),
        (9, lambda given: given[9] * 0, "forward key_res"),
        (12, lambda given: given[12] if given[12] is None else ~given[12], "forward replayed.y"),
        (4, lambda given: given[4].detach(), "backward key_weight"),
    ],
    ids=["value is key", "one head's mask", "no key bias", "bits inverted", "gradient lost"],
)
def test_npu_faults(first_failure, position, replacement, where):
    def edit(arguments):
        arguments[position] = replacement(arguments)

    assert first_failure(NpuAttention(), npu_with(edit), dropout=0.5) == where
