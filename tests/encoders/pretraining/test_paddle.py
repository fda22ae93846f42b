"""A run in Paddle has the bits of one in PyTorch, also where Paddle's own kernels are dead."""

import numpy as np
import pytest

pytest.importorskip("paddle")

import paddle

from bert_parity.encoders.paddle import BertForPreTraining, Lamb, health
from bert_parity.kernels.backends import use_backend

pytestmark = pytest.mark.paddle


@pytest.fixture(autouse=True)
def beside_pytorch(device):
    """With "cuda", a GPU build of Paddle lends its memory, and a CPU build's tensors are staged."""
    previous = paddle.get_device()
    paddle.set_device("gpu:0" if device == "cuda" and paddle.is_compiled_with_cuda() else "cpu")
    with use_backend("cuda" if device == "cuda" else "auto"):
        yield
    paddle.set_device(previous)


def twin_of(source, **options):
    model = BertForPreTraining(source.config, compute_dtype=source.compute_dtype)
    state = {name: x.cpu().numpy() for name, x in source.state_dict().items()}
    assert model.set_state_dict(state) == ([], [])
    # In the order of `make_lamb`'s groups.
    parameters = sorted(model.parameters(), key=lambda x: -x.ndim)
    return model, Lamb(
        0.01, parameters=parameters, exclude_from_weight_decay_fn=lambda x: x.ndim == 1, **options
    )


def assert_same_weights(model, source):
    for ours, (name, theirs) in zip(model.parameters(), source.named_parameters(), strict=True):
        assert np.array_equal(ours.numpy(), theirs.numpy(force=True)), name


@pytest.mark.parametrize("dead", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8"])
def test_a_run_has_pytorch_s_bits(build, make_batch, make_lamb, monkeypatch, device, dtype, dead):
    if dead:
        monkeypatch.setattr(health, "kernel_problem", lambda: "dead")
    options = {"loss_scale": 2.0**18 if dtype == "float16" else None}
    source = build(dtype, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    runs = (source, make_lamb(source, **options)), twin_of(source, **options)
    for step in range(100 if device == "cuda" else 5):
        for key in (2 * step, 2 * step + 1):
            results = [model(*make_batch(key), dropout_key=key) for model, _ in runs]
            assert [x.item() for x in results[0]] == [x.item() for x in results[1]]
            for (_, optimizer), (loss, *_) in zip(runs, results, strict=True):
                optimizer.backward(loss) if step % 2 == 0 or options["loss_scale"] else loss.backward()
        for _, optimizer in runs:
            optimizer.step()
        runs[0][1].zero_grad()
        runs[1][1].clear_grad()
    assert_same_weights(runs[1][0], source)
    assert runs[1][1].state_dict()["state"][0]["steps"].item() >= 2


def test_an_optimiser_s_state_moves_from_pytorch_and_through_a_file(build, make_batch, make_lamb, tmp_path):
    source = build()
    lamb = make_lamb(source)

    def step(model, optimizer, seed):
        optimizer.backward(model(*make_batch(seed))[0])
        optimizer.step()

    step(source, lamb, 0)
    lamb.zero_grad()
    (_, moved), (model, loaded) = twin_of(source), twin_of(source)
    states = lamb.state_dict()["state"].items()
    moved.set_state_dict(
        {"state": {at: {k: x.cpu().numpy() for k, x in state.items()} for at, state in states}}
    )
    paddle.save(moved.state_dict(), str(tmp_path / "lamb.pdopt"))
    loaded.set_state_dict(paddle.load(str(tmp_path / "lamb.pdopt")))
    step(source, lamb, 1)
    step(model, loaded, 1)
    assert_same_weights(model, source)


def test_groups_schedulers_and_clipping_are_spelled_as_in_paddle(build, make_batch, make_lamb):
    source = build()
    model, lamb = twin_of(source)[0], make_lamb(source, max_grad_norm=0.5)
    matrices, vectors = ([x for x in model.parameters() if x.ndim == rank] for rank in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0, "learning_rate": 2}]
    schedule = paddle.optimizer.lr.ExponentialDecay(0.01, 0.5)
    optimizer = Lamb(schedule, parameters=groups, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5))
    schedule.step()
    lamb.param_groups[0]["lr"] = 0.005
    for own, stepper in ((source, lamb), (model, optimizer)):
        own(*make_batch(0))[0].backward()
        stepper.step()
    assert_same_weights(model, source)
    with pytest.raises(ValueError, match="cannot set lr"):
        Lamb(parameters=[{"params": matrices, "lr": 1}])
