"""A whole training step in CUDA graphs, on a new batch at each call."""

import copy

import pytest
import torch

from bert_parity.encoders.pytorch import CapturedStep, fuse_hugging_face

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def batch(seed, length=40, left=False):
    """On the host. Its token counts fall into several ranges."""
    random = torch.Generator().manual_seed(seed)
    mask = torch.arange(length) < torch.randint(1, length + 1, (6, 1), generator=random)
    ids = torch.randint(50, (6, length), generator=random)
    return {
        "input_ids": ids,
        "attention_mask": (mask.flip(1) if left else mask).long(),
        "labels": ids[:, 0] % 2,
    }


class Training:
    def __init__(self, stock, learning_rate=1e-3):
        self.model, self.python_runs = fuse_hugging_face(copy.deepcopy(stock).cuda().train()), 0
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), learning_rate, fused=True, capturable=True
        )

    def step(self, **tensors):
        self.python_runs += 1
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = self.model(**{name: x.cuda() for name, x in tensors.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@pytest.fixture
def classifier(stock_model):
    return stock_model(head="ForSequenceClassification", **NO_DROPOUT)


@pytest.mark.gpu
@pytest.mark.parametrize(("lengths", "most_graphs"), [((40,), 64), ((40, 24, 9), 64), ((40, 24, 9), 2)])
def test_it_trains_to_the_bits_of_eager_steps_under_a_schedule(classifier, lengths, most_graphs):
    results = []
    for captured in (False, True):
        training = Training(classifier, torch.tensor(1e-3, device="cuda"))
        schedule = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.9)
        step = CapturedStep(training.step, most_graphs=most_graphs) if captured else training.step
        losses = []
        for seed in range(24):
            losses.append(step(**batch(seed, lengths[seed % len(lengths)])))
            schedule.step()
        results.append([*losses, *training.model.parameters()])
    assert all(map(torch.equal, *results))
    assert training.python_runs < 24


@pytest.mark.gpu
def test_left_padding_after_right_padding(classifier, close):
    eager, captured = (Training(classifier, 0.0) for _ in range(2))
    step = CapturedStep(captured.step)
    for seed, left in enumerate([False, False, True, False, True, True]):
        close(step(**batch(seed, left=left)), eager.step(**batch(seed, left=left)), "bfloat16")


@pytest.mark.gpu
def test_each_replay_draws_new_dropout(stock_model):
    training = Training(stock_model(head="ForSequenceClassification", classifier_dropout=0), 0.0)
    step = CapturedStep(training.step)
    assert len({step(**batch(0)).item() for _ in range(6)}) > 3
    assert training.python_runs == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda training: training.optimizer.param_groups[0].update(lr=0.5), "lr"),
        (lambda training: training.optimizer.load_state_dict(training.optimizer.state_dict()), "state"),
        (lambda training: training.model.bfloat16(), "params"),
    ],
)
def test_a_change_that_the_graphs_would_miss_is_refused(classifier, change, named):
    training = Training(classifier)
    step = CapturedStep(training.step)
    for _ in range(3):
        step(**batch(0))
    change(training)
    with pytest.raises(RuntimeError, match=f"optimiser's {named} changed"):
        step(**batch(0))


@pytest.mark.gpu
def test_a_batch_holds_only_tensors_and_constants():
    with pytest.raises(TypeError, match="texts is a list"):
        CapturedStep(print)(texts=["a"])


def test_it_needs_a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a CUDA device"):
        CapturedStep(print)
