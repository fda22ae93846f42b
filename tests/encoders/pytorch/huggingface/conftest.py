import contextlib
import copy
import warnings

import pytest

from bert_parity.encoders.recording import recording
from bert_parity.fixtures.core.errors import InputNotice

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}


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
            vocab_size=50, initializer_range=0.15, **SIZES | fields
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
    def check(fused, stock):
        for (name, ours), theirs in zip(fused.named_parameters(), stock.parameters(), strict=True):
            if theirs.grad is None or not theirs.grad.any():
                assert ours.grad is None or not ours.grad.any(), name
            elif not name.endswith(("key.bias", "key.base_layer.bias")):  # zero in theory, so only noise
                close(ours.grad, theirs.grad)

    return check
