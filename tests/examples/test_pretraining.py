"""Both pre-training examples, their loaders and their launchers."""

import re
from pathlib import Path

import numpy as np
import pytest

from bert_parity.fixtures import ShardDataset, generate_shard

HERE = Path(__file__).parent
SCRIPTS = {"torch": "pretrain_pytorch", "paddle": "pretrain_paddle"}


@pytest.fixture(params=["torch", pytest.param("paddle", marks=pytest.mark.paddle)])
def framework(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def script(framework, example):
    return example(SCRIPTS[framework])


def test_the_loss_falls_on_the_generated_shard(script, capsys, losses_in, tmp_path):
    script.main(["--steps", "30", "--device", "cpu", "--events", str(tmp_path / "log")])
    printed = capsys.readouterr().out
    first, *_, last = losses_in(printed)
    assert last < first - 0.7
    assert "held out: masked-LM accuracy" in printed


def test_given_shards_and_the_events(script, capsys, losses_in, events_in, tmp_path):
    pytest.importorskip("mlperf_logging")
    generate_shard(shard := str(tmp_path / "part.hdf5"), samples=6, max_length=16, variable_length=True)
    words = [
        "--steps",
        "3",
        "--batch-size",
        "4",
        "--shards",
        shard,
        "--eval-shards",
        shard,
        "--device",
        "cpu",
    ]
    script.main([*words, "--dtype", "bfloat16", "--events", str(tmp_path / "log")])
    events = events_in(tmp_path / "log")
    intervals = [event["key"] for event in events if event["event_type"] != "POINT_IN_TIME"]
    assert intervals == ["init_start", "init_stop", "run_start", "run_stop"]
    values = {event["key"]: event["value"] for event in events}
    assert (values["global_batch_size"], values["train_samples"]) == (4, 12)
    assert 0 <= values["eval_accuracy"] <= 1
    assert values["tracked_stats"]["loss"] == pytest.approx(losses_in(capsys.readouterr().out)[-1], abs=1e-4)


def test_a_missing_shard_is_refused_in_one_line(script, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        script.main(
            ["--shards", str(tmp_path / "absent.hdf5"), "--device", "cpu", "--events", str(tmp_path / "log")]
        )
    assert "absent.hdf5" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("variable_length", [False, True])
def test_the_loader_gives_each_rank_its_share(script, tmp_path, variable_length, workers):
    generate_shard(path := tmp_path / "part.hdf5", samples=9, max_length=24, variable_length=variable_length)
    everything = ShardDataset(path, max_length=24).batch(range(8))
    for rank in range(2):
        dataset = ShardDataset(path, rank=rank, world_size=2, max_length=24)
        batches = [
            [tensor.cpu().numpy() for tensor in batch]
            for batch in script.DataLoader(dataset, batch_size=2, num_workers=workers)
        ]
        for parts, expected in zip(zip(*batches, strict=True), everything, strict=True):
            np.testing.assert_array_equal(np.concatenate(parts), expected[rank::2], strict=True)


@pytest.mark.paddle
def test_paddle_refuses_to_train_where_it_fails_the_known_sum(example, monkeypatch, capsys):
    pytest.importorskip("paddle")
    script = example("pretrain_paddle")
    monkeypatch.setattr(script, "kernel_problem", lambda: "a known sum gives a wrong result")
    with pytest.raises(SystemExit, match="2"):
        script.main([])
    assert "known sum" in capsys.readouterr().err


@pytest.fixture
def assert_lamb_is_as_in_one_process(example, monkeypatch, tmp_path):
    def check(framework):
        monkeypatch.syspath_prepend(HERE)
        monkeypatch.chdir(tmp_path)
        example(SCRIPTS[framework]).main(example("ranks").lamb_words("alone", 4))
        example("ranks").assert_same_run("together", "alone")

    return check


def test_two_processes_under_torchrun(launch, port, assert_lamb_is_as_in_one_process):
    """pytorch_rank.py checks the gradients under DDP and FSDP, an FSDP step, and each rank's dropout."""
    pytest.importorskip("torch")
    loopback = "--master-addr", "127.0.0.1", "--master-port", port
    printed = launch("torch.distributed.run", "--nproc-per-node", 2, *loopback, HERE / "pytorch_rank.py")
    assert len(re.findall("Training on 2 x cpu .*: 2 steps of 8 sequences", printed)) == 2
    assert_lamb_is_as_in_one_process("torch")


@pytest.mark.paddle
def test_two_processes_under_paddles_launcher(launch, port, assert_lamb_is_as_in_one_process):
    """paddle_rank.py checks the gradients and each rank's dropout."""
    if pytest.importorskip("paddle").is_compiled_with_cuda():
        pytest.skip("the launcher of a GPU build gives each process a card")
    loopback = "--host", "127.0.0.1", "--ips", "127.0.0.1", "--start_port", port
    printed = launch("paddle.distributed.launch", "--nproc_per_node", 2, *loopback, HERE / "paddle_rank.py")
    assert "Training on 2 x cpu in float32: 2 steps of 8 sequences" in printed
    assert_lamb_is_as_in_one_process("paddle")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pytorch_learns_on_a_gpu(example, capsys, losses_in, tmp_path, dtype):
    example("pretrain_pytorch").main(["--steps", "40", "--dtype", dtype, "--events", str(tmp_path / "log")])
    printed = capsys.readouterr().out
    first, *_, last = losses_in(printed)
    assert "1 x cuda" in printed
    assert last < first - 0.7
