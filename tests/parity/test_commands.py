import dataclasses
from pathlib import Path

import numpy as np
import pytest

from bert_parity.fixtures import (
    BertConfig,
    generate_fixture,
    generate_shard,
    load_fixture,
    preset_fixture,
    save_fixture,
)
from bert_parity.fixtures.io.export import export_weights
from bert_parity.fixtures.model.precision import PRECISIONS
from bert_parity.parity.cli import COMMANDS
from bert_parity.parity.diagnosis.edits import LayerUnderTest
from bert_parity.parity.diagnosis.faults import KNOWN
from bert_parity.parity.verdict.gaps import BLIND

ROOT = Path(__file__).parents[2]
PORTS = Path(__file__).with_name("ports.py")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    run = cli(command, "--help")
    assert run.status == 0 and f"bert-parity {command}" in run.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check --target nonsense", "Unknown target 'nonsense'. Give FILE.py:FUNCTION"),
        ("check --target absent.py:build", "absent.py: no such file"),
        ("check --dropout 1.5", "--dropout is 1.5"),
        ("check --dropout nan", "--dropout is nan"),
        ("check --atol inf", "--atol is inf"),
        ("check --seed -1", "--seed is -1"),
        ("check --timeout 0", "--timeout is 0"),
        ("check --dtype int8", "invalid choice"),
        ("check --require torch-fast", "--require names 'torch-fast'"),
        ("check --python paddle=absent", "absent: no such program"),
        ("check --mapping junk.h5", "junk.h5"),
        ("check --json .", "is a folder"),
        ("check --html junk.h5/page.html", "cannot be written"),
        ("check --target torch-fused --fixture junk.h5", "junk.h5: not a whole HDF5 file"),
        ("check --target torch-fused --keep-weights", "Give --checkpoint"),
        ("fixture --preset tiny --fixture junk.h5", "Give one source"),
        ("fixture --text junk.h5", "--text does not apply to a preset"),
        ("fixture --layers 0", "num_hidden_layers is 0"),
        ("fixture --preset mlperf --batch 60000 --max-length 1000000", "GiB"),
        ("record", "Give --target once"),
        ("compare absent.h5", "absent.h5: no such file"),
        ("compare junk.h5 junk.h5", "junk.h5"),
        ("sweep --seeds 0", "--seeds is 0"),
        ("blind-spots --layer 3", "Give 0 to 2"),
    ],
)
def test_bad_input_is_refused_with_status_2(cli, words, message):
    Path("junk.h5").write_bytes(b"\x00\xffjunk" * 9)
    run = cli(*words.split())
    assert run.status == 2 and message in run.err and not run.out


def test_fixture_writes_what_the_preset_gives(cli):
    assert cli("fixture", "f.h5", "--seed", "4", "--lengths", "5,0,2", "--layers", "2").status == 0
    assert (
        load_fixture("f.h5").content_hash == preset_fixture(seed=4, lengths=[5, 0, 2], layers=2).content_hash
    )
    assert cli("fixture", "--lengths", "full", "-o", "g.h5").status == 0
    assert load_fixture("g.h5").mask.all()


def test_a_shard_gives_the_batch(cli):
    generate_shard("shard.hdf5", samples=8, max_length=16)
    assert cli("fixture", "--shard", "shard.hdf5", "--batch", "3").status == 0
    fixture = load_fixture("fixture.h5")
    assert len(fixture.mask) == 3 and "shard.hdf5" in cli("fixture", "--shard", "shard.hdf5").out


def test_convert_keeps_the_weights(cli, small):
    Path("config.json").write_text(small.config.to_json_string())
    np.savez("model.npz", **export_weights(small.weights, small.config, "huggingface"))
    assert cli("convert", "model.npz", "out/model.pdparams", "--scheme", "paddle").status == 0
    run = cli("fixture", "--checkpoint", "out/model.pdparams")
    assert "bert-parity: note: " in run.err and "the input is random" in run.err
    for name, array in load_fixture("fixture.h5").weights.items():
        np.testing.assert_array_equal(array, small.weights[name])


@pytest.mark.paddle
def test_the_broken_example_is_diagnosed_and_the_mended_one_passes(cli):
    pytest.importorskip("paddle")
    build, mended = (f"{ROOT}/examples/broken_paddle_port.py:{name}" for name in ("build", "mended"))
    run = cli(
        "check",
        "--target",
        build,
        "--target",
        mended,
        "--device",
        "cpu",
        "--json",
        "result.json",
        "--html",
        "page.html",
    )
    broken, right = run.data["targets"]
    assert (run.status, run.data["passed"], right["status"]) == (1, False, "passed")
    assert (broken["name"], broken["status"], broken["backend"], broken["cause"]) == (
        build,
        "failed",
        "cpu",
        "gelu-variant",
    )
    place = {"layer": 0, "tensor": "ffn.activation", "direction": "forward"}
    assert broken["first_divergence"] == place | {"module": "layers.0", "scenario": "fixture"}
    assert "layernorm-eps (layers 0 to 2" in run.out and "gelu-variant" in Path("page.html").read_text()


def test_a_sweep_reports_each_seed(cli):
    pytest.importorskip("torch")
    targets = ["--target", "torch-fused", "--target", f"{PORTS}:correct"]
    run = cli(
        "sweep",
        *targets,
        "--seeds",
        "3",
        "--seed",
        "5",
        "--layers",
        "1",
        "--device",
        "cpu",
        "--json",
        "result.json",
    )
    pairs = [row["pairs"][0] for row in run.data["seeds"]]
    assert run.status == 0 and [row["seed"] for row in run.data["seeds"]] == [5, 6, 7]
    assert all(not pair["bitwise"] and 0 < pair["differing_elements"] <= pair["elements"] for pair in pairs)
    assert len({pair["summed_difference"] for pair in pairs}) == 3 and "PASS: 3 of 3 seeds" in run.out


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_the_faults_that_a_pass_disclaims_are_those_that_slip_through(cli, dtype):
    run = cli("blind-spots", "--dtype", dtype, "--json", "result.json")
    assert [fault["cause"] for fault in run.data["faults"]] == [
        cause for cause in KNOWN if KNOWN[cause].planted(LayerUnderTest(preset_fixture("tiny").config))
    ]
    assert (run.status, tuple(run.data["missed"])) == (int(dtype != "float32"), BLIND[dtype])


def test_all_positive_weights_and_a_full_mask_are_exposed_as_blind(cli):
    fixture, random = (
        generate_fixture(BertConfig(10, 1024, 1, 16, 256, "gelu_tanh"), [8, 8]),
        np.random.default_rng(0),
    )
    weights = {name: random.uniform(0, 0.25, array.shape) for name, array in fixture.weights.items()}
    save_fixture(
        dataclasses.replace(fixture, weights=weights, hidden_states=random.uniform(0, 1, (2, 8, 1024))),
        "f.h5",
    )
    run = cli("blind-spots", "--fixture", "f.h5", "--atol", "1e-2", "--json", "result.json")
    assert run.status == 1 and {"activation", "gelu-variant", "mask-ignored", "mask-added"} <= set(
        run.data["missed"]
    )
    unseen_in_output = {fault["cause"] for fault in run.data["faults"] if not fault["by_output"]}
    assert {"activation", "attention-scale", "residual-missing", "qkv-layout"} <= unseen_in_output


def test_the_docs_list_every_known_fault():
    page = (ROOT / "docs" / "faults.md").read_text()
    assert not [cause for cause in KNOWN if f"| `{cause}` |" not in page]
