"""A fused Hugging Face model, on a new batch at each step, with replay and without."""

import copy

import pytest

from bert_parity.kernels.backends import use_replay

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from bert_parity.encoders.pytorch import fuse_hugging_face  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:the fused model is running on a CPU")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
# In BERT, DistilBERT and MPNet. They have no gradient in theory, so theirs hold only noise.
KEY_BIASES = "key.bias", "k_lin.bias", "attn.k.bias"


def build(device, family="Bert", head="ForSequenceClassification", rate=0.1):
    rates = {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, initializer_range=0.15, **SIZES | rates)
    return getattr(transformers, family + head)(config).to(device)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def batch(device, seed, length=None, labelled=True):
    random = torch.Generator().manual_seed(seed)
    length = length or 9 + seed % 7
    mask = torch.arange(length) < torch.randint(1, length + 1, (5, 1), generator=random)
    ids, types = (torch.randint(rows, (5, length), generator=random) for rows in (50, 2))
    tensors = {"input_ids": ids, "attention_mask": mask.long(), "token_type_ids": types}
    return {
        name: x.to(device) for name, x in (tensors | {"labels": types[:, 0]} if labelled else tensors).items()
    }


def train(model, device, dtype=None, learning_rate=0.01):
    """The logits of steps that each sum two batches' losses, and the last gradients."""
    torch.manual_seed(1)
    optimizer, logits = torch.optim.SGD(model.parameters(), learning_rate), []
    for step in range(4):
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype is not None):
            outputs = [model(**batch(device, 2 * step + part)) for part in range(2)]
        (outputs[0].loss + outputs[1].loss).backward()
        optimizer.step()
        logits += [output.logits for output in outputs]
    return logits + [x.grad for name, x in model.named_parameters() if not name.endswith(KEY_BIASES)]


@pytest.mark.parametrize(("family", "dtype"), [("Bert", None), ("Roberta", None), ("Bert", torch.bfloat16)])
def test_training_is_the_same_without_replay(device, same, passes_run, family, dtype):
    if dtype and device == "cpu":
        pytest.skip("only a real card repeats its roundings")
    model = fuse_hugging_face(build(device, family))
    found = train(copy.deepcopy(model), device, dtype)
    with use_replay(False):
        same(found, train(model, device, dtype))
    assert len(passes_run) == 16


def test_checkpointing_changes_no_result(device, same):
    model = fuse_hugging_face(build(device))
    found = train(copy.deepcopy(model), device)
    model.gradient_checkpointing_enable()
    same(found, train(model, device))


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_replayed_training_gives_stock_s_gradients(device, close, family):
    stock = build(device, family, rate=0.0)
    found = train(fuse_hugging_face(copy.deepcopy(stock)), device)
    for ours, theirs in zip(found, train(stock, device), strict=True):
        close(ours, theirs, "float32" if device == "cpu" else "float16")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_encoding_keeps_its_outputs_and_follows_new_weights(device, same, close, replays, dtype):
    stock = build(device, head="Model").eval()
    model = fuse_hugging_face(copy.deepcopy(stock).to(getattr(torch, dtype)))
    batches = [batch(device, seed, labelled=False) for seed in range(6)]
    for _ in range(2):
        with torch.inference_mode():
            kept = [model(**tensors).to_tuple() for tensors in batches]
            for tensors, found in zip(batches, kept, strict=True):
                expected = stock(**tensors)
                close(found[0], expected[0] * tensors["attention_mask"][..., None], dtype)
                close(found[1], expected[1], dtype)
                with use_replay(False):
                    same(found, model(**tensors).to_tuple())
        stock = build(device, head="Model").eval()
        model.load_state_dict(stock.state_dict())
    assert replays


def test_frozen_and_unused_parameters_get_no_gradient(device):
    model = fuse_hugging_face(build(device, head="Model"))
    model.embeddings.requires_grad_(False)
    model(**batch(device, 0, labelled=False)).last_hidden_state[..., 0].sum().backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None) == name.startswith("encoder"), name


@pytest.mark.parametrize(("rank", "dtype"), [(4, None), (8, torch.bfloat16), (16, torch.float16)])
def test_lora_is_the_same_without_replay(device, same, passes_run, rank, dtype):
    if dtype and device == "cpu":
        pytest.skip("only a real card repeats its roundings")
    model = fuse_hugging_face(with_lora(build(device), r=rank, lora_dropout=0.1))
    found = train(copy.deepcopy(model), device, dtype)
    with use_replay(False):
        same(found, train(model, device, dtype))
    assert len(passes_run) == 16


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_replayed_lora_gives_stock_s_gradients(device, close, dtype):
    if dtype and device == "cpu":
        pytest.skip("the products that differ by dtype are the card's")
    stock = with_lora(build(device, rate=0.0), r=8)
    found = train(fuse_hugging_face(copy.deepcopy(stock)), device, dtype, learning_rate=0)
    for ours, theirs in zip(found, train(stock, device, learning_rate=0), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            close(ours, theirs, str(dtype or "float32").removeprefix("torch."))


FAMILIES = {
    "Ernie": {"use_task_id": True},
    "DistilBert": {"hidden_dim": 96},
    "Albert": {"embedding_size": 32},
    "MPNet": {},
    "ModernBert": {"local_attention": 4, "pad_token_id": 0, "attention_dropout": 0.1},
    "NomicBert": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_the_same_without_replay(device, same, passes_run, family):
    config = getattr(transformers, f"{family}Config")(vocab_size=50, **SIZES | FAMILIES[family])
    model = fuse_hugging_face(getattr(transformers, f"{family}ForSequenceClassification")(config).to(device))
    found = train(copy.deepcopy(model), device)
    with use_replay(False):
        same(found, train(model, device))
    assert len(passes_run) == 16
