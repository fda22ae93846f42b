"""Inference that is launched before its tokens are counted gives what counting first would."""

import copy

import pytest

from bert_parity.encoders.model import replay
from bert_parity.encoders.model.forecast import Forecast, capacity
from bert_parity.kernels.backends import use_replay
from bert_parity.kernels.core.sequences import bucket

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from bert_parity.encoders.pytorch import BertEncoder, fuse_hugging_face  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:the fused model is running on a CPU")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def mask_of(device, count, length, fill, seed=0):
    """With holes, but with no padding in the first column."""
    mask = torch.rand(count, length, generator=torch.Generator().manual_seed(seed)) < fill
    mask[:, 0] = True
    return mask.to(device)


def counted_first(run, *arguments):
    with use_replay(False):
        return run(*arguments)


def fused_model(device, family="Bert", **fields):
    config = getattr(transformers, f"{family}Config")(vocab_size=50, pad_token_id=0, **SIZES | fields)
    stock = getattr(transformers, f"{family}Model")(config).to(device).eval()
    model = fuse_hugging_face(copy.deepcopy(stock))
    return stock, lambda ids, mask: model(input_ids=ids, attention_mask=mask).to_tuple()


def test_a_forecast_covers_the_recent_batches_in_few_sizes():
    assert all(tokens <= capacity(tokens) == bucket(capacity(tokens)) for tokens in range(70_000))
    assert len({capacity(tokens) for tokens in range(2**14 + 1, 2**15 + 1)}) == 8
    forecast = Forecast()
    assert forecast.rows(10**6) == 0
    for tokens in (9000, *[100] * 63):
        forecast.note(tokens)
    assert (forecast.rows(10**6), forecast.rows(1000)) == (9216, 1024)
    forecast.note(100)
    assert forecast.rows(10**6) == 128


@pytest.mark.parametrize("every", [False, True])
def test_only_the_first_batch_and_a_larger_one_wait(make_config, family, device, same, waits, every):
    encoder, waited, kept = BertEncoder(make_config(**family)).to(device).eval(), [], []
    shapes = (40, 0.3), (31, 0.2), (44, 0.9), (40, 0.1), (9, 1.0), (45, 0.8)
    batches = [(torch.randn(6, x[0], 64, device=device), mask_of(device, 6, *x)) for x in shapes]
    for tensors in batches:
        waits.clear()
        kept.append(encoder(*tensors, every))
        waited.append(len(waits))
    assert waited == [1, 0, 1, 0, 0, 0]
    for found, tensors in zip(kept, batches, strict=True):
        same(found, counted_first(encoder, *tensors, every))


@pytest.mark.parametrize("family", ["Bert", "Roberta", "MPNet", "ModernBert"])
def test_token_ids_of_any_layout(device, same, waits, family):
    _, run = fused_model(device, family)
    run(torch.ones(6, 40, dtype=torch.long, device=device), mask_of(device, 6, 40, 0.5))
    ids, mask = torch.randint(50, (6, 40), device=device), mask_of(device, 6, 40, 0.4, seed=1)
    for tensors in (
        (ids, mask.long()),
        (ids.int().T.contiguous().T[:, :33], mask[:, :33]),
        (ids[:, :9], None),
    ):
        waits.clear()
        found = run(*tensors)
        assert not waits
        same(found, counted_first(run, *tensors))


def test_an_unusual_mask_is_read_as_ever_and_wastes_one_pass(make_config, device, same, passes_run):
    encoder, hidden = BertEncoder(make_config()).to(device).eval(), torch.randn(3, 9, 64, device=device)
    mask = mask_of(device, 3, 9, 0.7)
    for refused, words in ((mask * 2, "other than 0 and 1"), (mask * 0.0, "ambiguous"), (mask[:2], "shape")):
        encoder(hidden, mask)
        with pytest.raises(ValueError, match=words):
            encoder(hidden, refused)
    for unusual in (~mask * -2.0, mask & False):
        encoder(hidden, mask)
        passes_run.clear()
        for _ in range(3):
            same(encoder(hidden, unusual), counted_first(encoder, hidden, unusual))
        assert len(passes_run) == 1


def test_batches_too_large_to_replay_waste_one_pass(make_config, device, same, passes_run, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_ELEMENTS", 128 * 64)
    encoder, hidden = BertEncoder(make_config()).to(device).eval(), torch.randn(3, 90, 64, device=device)
    for fill in (0.1, 0.9, 0.9, 0.9):
        tensors = hidden, mask_of(device, 3, 90, fill), False
        same(encoder(*tensors), counted_first(encoder, *tensors))
    assert len(passes_run) == 2


def test_left_padding_and_bad_ids_are_still_noticed(device, close):
    stock, run = fused_model(device)
    ids, mask = torch.randint(50, (3, 9), device=device), mask_of(device, 3, 9, 0.6)
    run(ids, mask)
    left_padded = mask.roll(1, 1) & (torch.arange(9, device=device) > 0)
    close(run(ids, left_padded)[1], stock(ids, left_padded).pooler_output)
    if device == "cpu":  # On a card, stock's own error ends the process.
        run(ids, mask)
        with pytest.raises(IndexError):
            run(ids.masked_fill(mask, 50), mask)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, "float8"])
@pytest.mark.parametrize("family", ["Bert", "MPNet", "ModernBert"])
def test_skipped_tiles_change_no_bit(same, family, dtype):
    """The products take several waves here. The first batch leaves NaN wherever a later one skips."""
    if dtype == "float8" and (family == "ModernBert" or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("float8 is for post-norm layers on Hopper")
    sizes = SIZES | {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 1024}
    config = getattr(transformers, f"{family}Config")(**sizes)
    encoder = BertEncoder(config, compute_dtype=dtype).to("cuda", torch.float16).eval()
    hidden = torch.randn(64, 400, 512, device="cuda", dtype=torch.float16)
    encoder(hidden * torch.nan, mask_of("cuda", 64, 400, 0.9))
    for seed, fill in enumerate((0.0, 0.07, 0.33, 0.34, 0.5, 0.68, 0.89, 1.0, 0.2)):
        mask = mask_of("cuda", 64, 400, fill, seed)
        same(encoder(hidden, mask), counted_first(encoder, hidden, mask))
