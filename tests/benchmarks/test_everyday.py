"""The everyday jobs' contenders, at a small size on the CPU."""

import importlib
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:the fused model is running on a CPU")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda _: None)
    torch.manual_seed(0)
    return lambda name: importlib.import_module(f"benchmarks.everyday.{name}")


@pytest.fixture
def tiny(load):
    return load("workload").Workload("tiny", 4, 24, "cpu")


@pytest.mark.parametrize(
    ("module", "function", "arguments", "needs"),
    [
        ("encoding", "job_cases", (2.0, 1), "transformers"),
        ("finetuning", "loop_cases", (1, 1), "transformers"),
        ("finetuning", "collator_cases", (1, 1), "accelerate"),
        ("finetuning", "lora_cases", (1, 1), "peft"),
        ("sentences", "job_cases", ("SentenceTransformer.encode", 2), "sentence_transformers"),
        ("sentences", "job_cases", ("CrossEncoder.predict", 2), "sentence_transformers"),
    ],
)
def test_a_job_is_verified_and_timed(load, tiny, module, function, arguments, needs):
    pytest.importorskip(needs)
    steady, first = getattr(load(module), function)(tiny, *arguments)
    steady.verify()
    assert not steady.unavailable
    for name in ("ours", "Hugging Face"):
        assert len(steady.contenders[name]()) == load("race").ROUNDS
        assert first.contenders[name]()[0] > 0


def test_all_contenders_get_the_same_batches_and_none_twice(load):
    race, seen = load("race"), {"ours": [], "peer": []}
    contenders = {name: race.Contender(lambda x, to=to: to.append(x) or x, int) for name, to in seen.items()}
    race.Race(contenders, steps=3, warm_up=4).samples("ours")
    assert seen["ours"] == seen["peer"] == list(range(1 + 4 + 3 * race.ROUNDS))


def test_a_wrong_result_is_never_timed(load, tiny, monkeypatch):
    def broken(model):
        model.encoder.layer[1].output.LayerNorm.eps = 0.1
        return model

    monkeypatch.setattr(load("encoding"), "fuse_hugging_face", broken)
    with pytest.raises(AssertionError, match="ours errs"):
        load("encoding").job_cases(tiny, 2.0, 1)[0].verify()


def test_every_run_of_trainer_is_in_half_precision(load, tiny):
    pytest.importorskip("accelerate")
    finetuning, dtypes = load("finetuning"), []
    model = finetuning._Models(tiny).stock
    model.classifier.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    for seed in range(2):
        finetuning._train(model, tiny, [seed])
    assert dtypes == [torch.bfloat16] * 2
