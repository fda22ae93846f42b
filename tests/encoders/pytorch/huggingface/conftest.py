import contextlib
import copy
import warnings

import pytest

from bert_parity.encoders.recording import recording
from bert_parity.fixtures.core.errors import InputNotice

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
KEY_BIASES = ("key.bias", "key.base_layer.bias", "k_lin.bias", "attn.k.bias")
FAMILY_FIELDS = {
    "Ernie": {"use_task_id": True},
    "Electra": {"embedding_size": 32},
    "DistilBert": {"hidden_dim": 96},
    "Albert": {"embedding_size": 32, "num_hidden_layers": 3, "num_hidden_groups": 2},
    "ModernBert": {"local_attention": 4, "global_attn_every_n_layers": 2, "num_hidden_layers": 3}
    | {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
}


@pytest.fixture(autouse=True)
def notices():
    """The text of each notice so far, but for the one about running on a CPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputNotice)
        yield lambda about_cpu=False: [
            str(each.message)
            for each in caught
            if each.category is InputNotice and ("on a CPU" in str(each.message)) == about_cpu
        ]


@pytest.fixture
def stock_model():
    """Its biases and norms are not trivial."""

    def make(family="Bert", head="Model", **fields):
        config = getattr(transformers, f"{family}Config")(
            vocab_size=50, initializer_range=0.15, **SIZES | FAMILY_FIELDS.get(family, {}) | fields
        )
        model = getattr(transformers, family + head)(config).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.ndim == 1:
                    parameter += 0.2 * torch.randn_like(parameter)
        return model

    return make


@pytest.fixture
def twins(stock_model):
    """A stock model, and a fused copy."""
    from bert_parity.encoders.pytorch import fuse_hugging_face

    def make(*args, device="cpu", **fields):
        stock = stock_model(*args, **fields).to(device)
        return stock, fuse_hugging_face(copy.deepcopy(stock))

    return make


@pytest.fixture
def ids():
    return torch.randint(3, 50, (3, 7))


@pytest.fixture
def mask():
    """14 tokens, padded on the right."""
    return (torch.arange(7) < torch.tensor([[7], [4], [3]])).long()


@pytest.fixture
def rows_fused():
    """Gives a list that gets, for each layer that the kernels run, its number of rows."""

    @contextlib.contextmanager
    def count():
        rows = []

        def note(layer, name, direction, array):
            if (name, direction) == ("output", "forward"):
                rows.append(len(array))

        with recording(note):
            yield rows

    return count


@pytest.fixture
def same_gradients(close):
    def check(fused, stock, noise=0.0):
        for (name, ours), theirs in zip(fused.named_parameters(), stock.parameters(), strict=True):
            if theirs.grad is None or theirs.grad.abs().max() <= noise:
                assert ours.grad is None or ours.grad.abs().max() <= noise, name
            elif not name.endswith(KEY_BIASES):  # zero in theory, so only noise is left to compare
                close(ours.grad, theirs.grad)

    return check
