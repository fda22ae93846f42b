"""`--optimizer lamb`: MLPerf's benchmark, in both examples."""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from bert_parity.fixtures import BertConfig, ShardDataset, TrainingState, generate_shard

HERE = Path(__file__).parent
SCRIPTS = {"torch": "pretrain_pytorch", "paddle": "pretrain_paddle"}
FRAMEWORKS = ["torch", pytest.param("paddle", marks=pytest.mark.paddle)]
TINY = {
    "vocab_size": 203,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 16,
    "max_position_embeddings": 16,
    "initializer_range": 0.2,
    "model_type": "bert",
}


@pytest.fixture
def words(tmp_path, monkeypatch):
    """A run of a tiny model that crosses shards and epochs, and evaluates after every fourth step."""
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(TINY))
    for seed, name in enumerate(["shards/a.hdf5", "shards/b.hdf5", "held-out.hdf5"]):
        generate_shard(name, samples=11, max_length=16, vocab_size=203, seed=seed)
    return (
        "--optimizer lamb --device cpu --config config.json --shards shards --eval-shards held-out.hdf5 "
        "--events events.log --steps 8 --batch-size 3 --accumulate 2 --eval-every 24 --learning-rate 0.02 "
        "--readers 2"
    )


@pytest.fixture
def run(example, words):
    def call(framework, more=""):
        pytest.importorskip(framework)
        example(SCRIPTS[framework]).main(f"{words} {more}".split())

    return call


def assert_same_state(first, second):
    first, second = TrainingState.load(first), TrainingState.load(second)
    assert first.progress == second.progress
    for group in ("weights", "first_moments", "second_moments"):
        ours, theirs = (
            {name: x.tobytes() for name, x in getattr(state, group).items()} for state in (first, second)
        )
        assert len(ours) > 25 and ours == theirs


def test_the_default_run_stops_at_the_target_and_its_log_is_compliant(example, events_in, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("mlperf_logging")
    example("pretrain_pytorch").main(
        ["--optimizer", "lamb", "--device", "cpu", "--events", str(tmp_path / "log")]
    )
    events = events_in(tmp_path / "log")
    *before, last = [event["value"] for event in events if event["key"] == "eval_accuracy"]
    assert max(before) < 0.72 <= last and events[-1]["metadata"]["status"] == "success"
    checker = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--ruleset", "5.0.0", "log"]
    result = subprocess.run(checker, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "SUCCESS" in result.stdout + result.stderr


def test_the_steps_are_those_of_hugging_face_s_model_under_a_plain_lamb(run, example, capsys, losses_in):
    """From a checkpoint with heads, with a padded vocabulary, a warm-up and accumulation; in float64."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    still = TINY | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    Path("config.json").write_text(json.dumps(still))
    torch.manual_seed(0)
    start = transformers.BertForPreTraining(transformers.BertConfig(**still)).state_dict()
    torch.save({"model": start}, "model.ckpt-1.pt")
    options = "--steps 4 --warmup-steps 4 --start-warmup-step -1 --betas 0.6 0.85 --weight-decay 0.1"
    run("torch", f"--init-checkpoint model.ckpt-1.pt --checkpoint run.safetensors {options}")

    config = transformers.BertConfig(**still | {"vocab_size": 208, "pad_token_id": None})
    model = transformers.BertForPreTraining(config).double()
    parameters, data = dict(model.named_parameters()), example("mlperf_data")
    for name, parameter in parameters.items():
        parameter.data.zero_()[: len(start[name])] = start[name]
    moments = {name: (0 * parameter.data, 0 * parameter.data) for name, parameter in parameters.items()}

    def outputs(batch):
        ids, segments, mask, labels, next_sentence = map(torch.tensor, batch)
        labels = labels.where(labels > 0, -100)
        return model(ids, mask, segments, labels=labels, next_sentence_label=next_sentence), labels

    stream = data.SampleStream(data.shard_files(["shards"]), BertConfig(**still), seed=0)
    for step, rate in enumerate([0.01, 0.015, 0.005, 0.0], 1):
        model.zero_grad()
        batches = [stream.batch(range(at, at + 3)) for at in (6 * step - 6, 6 * step - 3)]
        (loss := sum(outputs(batch)[0].loss for batch in batches) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for name, parameter in parameters.items():
            mean, square = moments[name]
            mean.lerp_(parameter.grad, 0.4), square.lerp_(parameter.grad**2, 0.15)
            update = mean / (1 - 0.6**step) / ((square / (1 - 0.85**step)).sqrt() + 1e-6)
            if parameter.ndim == 2:
                update += 0.1 * parameter.data
                update *= parameter.data.norm() / update.norm()
            parameter.data -= rate * update

    assert losses_in(capsys.readouterr().out)[-1] == pytest.approx(loss.item(), abs=1e-4)
    weights = TrainingState.load("run.safetensors").weights
    assert weights.keys() == parameters.keys()
    for name in weights.keys() - {
        "bert.encoder.layer.0.attention.self.key.bias"
    }:  # Its gradient is rounding.
        np.testing.assert_allclose(weights[name], parameters[name].data, atol=2e-5, err_msg=name)


@pytest.mark.paddle
@pytest.mark.parametrize("dtype", ["float16", "float8"])
def test_a_run_moves_between_the_frameworks_with_the_same_bits(run, monkeypatch, capsys, dtype):
    save = TrainingState.save

    def keep_each(state, path):
        save(state, path)
        shutil.copy(path, f"{path}-{state.progress['position']['step']}")

    monkeypatch.setattr(TrainingState, "save", keep_each)
    for framework in SCRIPTS:
        run(framework, f"--dtype {dtype} --checkpoint {framework} --checkpoint-every 3")
    assert_same_state("torch", "paddle")
    for framework, other in zip(SCRIPTS, reversed(SCRIPTS), strict=True):
        run(framework, f"--dtype {dtype} --checkpoint {other}-3")
        assert f"Resuming {other}-3 after step 3" in capsys.readouterr().out
        assert_same_state(f"{other}-3", "torch")


def test_a_killed_run_resumes_with_the_same_bits_and_leaves_no_reader(run, words, example, capsys):
    pytest.importorskip("torch")
    longer = "--steps 60 --eval-every 1000"
    command = [sys.executable, example("pretrain_pytorch").__file__, *f"{words} {longer}".split()]
    with psutil.Popen(
        [*command, "--checkpoint", "killed", "--checkpoint-every", "1"], stdout=subprocess.PIPE
    ) as process:
        next(line for line in process.stdout if line.startswith(b"step  1/"))
        readers = process.children()
        next(line for line in process.stdout if line.startswith(b"step 20/"))
        process.kill()
        process.communicate(timeout=60)  # The readers hold the pipe open until they end.
    assert len(readers) == 2
    run("torch", f"{longer} --checkpoint killed")
    assert 19 <= int(re.search(r"after step (\d+)", capsys.readouterr().out)[1]) < 60
    run("torch", f"{longer} --checkpoint whole")
    assert_same_state("killed", "whole")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_state_of_version_1_resumes_and_a_changed_option_is_named(run, capsys, framework):
    shutil.copy(HERE / "data" / "training-state-v1.safetensors", "run")
    run(framework, "--checkpoint run --steps 9")
    printed = capsys.readouterr().out
    assert "after step 8" in printed and "--steps was 8, and is 9" in printed
    assert TrainingState.load("run").progress["optimizer"]["steps"] == 9


def test_evaluation_pools_the_masked_words_and_a_finished_run_stays_finished(run, example, events_in):
    pytest.importorskip("torch")
    pytest.importorskip("mlperf_logging")
    scored = []

    def score(self, batch):
        """One word right in each batch, of however many."""
        scored.append(np.count_nonzero(batch[3]))
        return 1 / scored[-1], scored[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(example("mlperf_pytorch").Learner, "score", score)
        for _ in range(2):
            run("torch", "--eval-samples 10 --target-accuracy 0.01 --checkpoint run")
    values = [(event["key"], event["value"]) for event in events_in(Path("events.log"))]
    words = np.count_nonzero(ShardDataset("held-out.hdf5").batch(range(10)).masked_lm_labels)
    assert len(scored) == 4 and ("eval_accuracy", 4 / words) in values
    assert values.count(("train_samples", 24)) == values.count(("eval_samples", 10)) == 2


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--optimizer adamw", "needs --optimizer lamb"),
        ("--shards absent", "absent: is no shard"),
        ("--shards config.json", "config.json"),
        ("--shards wide.hdf5", "larger vocab_size"),
        ("--eval-shards long.hdf5", "32 positions"),
        ("--checkpoint config.json", "config.json: truncated, or not a valid training state"),
        ("--checkpoint config.json/run", "cannot be written"),
        ("--checkpoint other", "another model"),
        ("--betas 0.9 1", "less than 1"),
    ],
)
def test_bad_input_is_refused_in_one_line(run, capsys, more, cause):
    generate_shard("wide.hdf5", samples=4, max_length=16, vocab_size=30000)
    generate_shard("long.hdf5", samples=4, max_length=32, vocab_size=203)
    TrainingState({}, {}, {}).save("other")
    with pytest.raises(SystemExit, match="2"):
        run("torch", more)
    assert cause in capsys.readouterr().err.splitlines()[-1]


def pack(source, path):
    """Two sequences to a row."""
    samples = list(ShardDataset(source))
    with h5py.File(path, "w") as file:
        for row, pair in enumerate(zip(samples[::2], samples[1::2], strict=True)):
            ids, segments, _, labels = (
                np.concatenate([sample[field][sample.input_mask == 1] for sample in pair])
                for field in range(4)
            )
            for name, values in {
                "input_ids": ids,
                "segment_ids": segments,
                "masked_lm_positions": np.flatnonzero(labels),
                "masked_lm_ids": labels[labels > 0],
                "packed_input_len": [sample.input_mask.sum() for sample in pair],
                "packed_masked_lm_len": [np.count_nonzero(sample.masked_lm_labels) for sample in pair],
                "next_sentence_labels": [sample.next_sentence_labels for sample in pair],
            }.items():
                file.require_dataset(name, (len(samples) // 2,), h5py.vlen_dtype(np.int16))[row] = values


def test_each_epoch_reads_all_three_kinds_of_shard_once_in_a_new_order(example, tmp_path):
    data, config = example("mlperf_data"), BertConfig()
    for seed, name in enumerate(["fixed.hdf5", "variable.hdf5", "to-pack"]):
        generate_shard(tmp_path / name, samples=6, max_length=40, variable_length=seed == 1, seed=seed)
    pack(tmp_path / "to-pack", tmp_path / "packed.hdf5")
    sources = [tmp_path / name for name in ("fixed.hdf5", "variable.hdf5", "to-pack")]

    def rows(batches):
        return [np.hstack(sample).tobytes() for batch in batches for sample in zip(*batch, strict=True)]

    def read(start):
        with contextlib.closing(
            data.Readers(data.SampleStream(data.shard_files([tmp_path]), config, 5), 2)
        ) as readers:
            return rows(readers.batches(range(at, at + 4) for at in range(start, 36, 4)))

    found, expected = read(0), rows([ShardDataset(sources).batch(range(18))])
    assert sorted(found[:18]) == sorted(found[18:]) == sorted(expected) and found[:18] != found[18:]
    assert read(20) == found[20:]


@pytest.mark.parametrize(("batch", "interval"), [(448, 150_000), (768, 150_000), (3072, 175_000)])
def test_evaluation_is_as_frequent_as_the_rules_say(example, batch, interval):
    options = argparse.Namespace(batch_size=batch // 8, accumulate=1, eval_every=None, shards=["wikipedia"])
    assert example("mlperf_recipe").samples_between_evaluations(options, ranks=8) == interval


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_target_is_reached_on_a_gpu(example, capsys, tmp_path, dtype):
    example("pretrain_pytorch").main(
        ["--optimizer", "lamb", "--dtype", dtype, "--events", str(tmp_path / "log")]
    )
    printed = capsys.readouterr().out
    assert "1 x cuda" in printed and "0.72 was reached" in printed
