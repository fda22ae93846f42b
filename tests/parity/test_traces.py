"""`record` and `compare`."""

import errno
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from whole_ports import OUTER_GRADIENTS

from bert_parity.parity.pipeline import portable

PORTS = Path(__file__).with_name("ports.py")
# Recorded by the first release from ports.py:correct. Never make it again: it must open for ever.
VERSION_1 = Path(__file__).parent / "data" / "trace-v1.h5"
# The same from whole_ports.py:correct. Its ids and embeddings are not in the file, but generated again.
VERSION_1_WHOLE = VERSION_1.with_name("trace-v1-whole.h5")
# With the gradients of its embeddings and pooler, whose upstream gradients are derived again too.
VERSION_1_WHOLE_GRADIENTS = VERSION_1.with_name("trace-v1-whole-gradients.h5")
# From ports.py:correct on VERSION_1's fixture, with a few scenarios. Never make it again either.
VERSION_2 = VERSION_1.with_name("trace-v2.h5")


@pytest.fixture
def copy(cli):
    return shutil.copy(VERSION_1, "copy.h5")


def edit_header(path, **changes):
    with h5py.File(path, "r+") as file:
        file.attrs["header"] = json.dumps(json.loads(file.attrs["header"]) | changes)


def test_a_version_1_trace_opens_and_passes(cli, copy):
    run = cli("compare", VERSION_1, copy, "--json", "result.json")
    assert run.status == 0 and run.data["pairs"][0]["bitwise"]
    assert len(run.data["targets"][0]["comparisons"]) > 150


def test_a_version_1_trace_of_a_whole_model_opens_and_passes(cli):
    run = cli("compare", VERSION_1_WHOLE, "--json", "result.json")
    names = [item["tensor"] for item in run.data["targets"][0]["comparisons"]]
    assert (run.status, names.count("embeddings.output"), names.count("pooler.output")) == (0, 2, 1)
    assert "the gradients of the embeddings" in run.out
    run = cli("compare", VERSION_1_WHOLE_GRADIENTS, "--json", "result.json")
    assert run.status == 0
    assert {item["tensor"] for item in run.data["targets"][0]["comparisons"]} >= OUTER_GRADIENTS


def test_a_version_2_trace_has_scenarios_and_is_compared_with_version_1(cli):
    run = cli("compare", VERSION_1, VERSION_2, "--json", "result.json")
    old, new = ([item["name"] for item in target["scenarios"]] for target in run.data["targets"])
    assert (run.status, run.data["pairs"][0]["passed"], old) == (0, True, ["fixture"])
    assert new == ["fixture", "accumulated", "left-padding", "outlier-features"]
    assert "scenarios that its trace lacks" in run.data["targets"][0]["not_checked"][-1]


def test_a_changed_sample_fails_its_scenario(cli):
    with h5py.File(shutil.copy(VERSION_2, "copy.h5"), "r+") as file:
        file["samples/scenario-left-padding/values"][5] += 0.1
    run = cli("compare", "copy.h5")
    assert run.status == 1 and "In scenario left-padding" in run.out
    assert cli("compare", "copy.h5", "--skip-scenarios", "masks").status == 0


@pytest.mark.parametrize("entry", ["scenarios/2", "samples/scenario-left-padding", "scenarios/0/mask"])
def test_a_trace_that_lost_part_of_a_scenario_is_refused(cli, entry):
    with h5py.File(shutil.copy(VERSION_2, "copy.h5"), "r+") as file:
        del file[entry]
    run = cli("compare", "copy.h5")
    assert run.status == 2 and "copy.h5" in run.err


def test_a_trace_without_gradients_says_so_beside_one_with_them(cli, copy):
    edit_header(copy, forward_only=True, target="inference")
    assert "inference: gradients" in cli("compare", VERSION_1, copy).out


def test_a_recorded_trace_is_judged_and_diagnosed_elsewhere(cli):
    pytest.importorskip("torch")
    for name, target in (("good.h5", "torch-fused"), ("bad.h5", f"{PORTS}:relu_in_layer_1")):
        assert cli("record", "--target", target, "--device", "cpu", "-o", name).status == 0
    run = cli("compare", "good.h5", "bad.h5", "--json", "result.json")
    good, bad = run.data["targets"]
    assert (run.status, good["status"], bad["cause"], bad["first_divergence"]["layer"]) == (
        1,
        "passed",
        "activation",
        1,
    )
    assert (good["device"], good["tf32"]) == ("cpu", False) and {"torch", "numpy", "python"} <= good[
        "versions"
    ].keys()
    run = cli("compare", "good.h5", VERSION_1)
    assert run.status == 2 and "different fixtures" in run.err


def test_a_changed_element_fails(cli, copy):
    with h5py.File(copy, "r+") as file:
        file["tensors/chain/1/backward/ffn_in.weight"][3, 2] += 0.01
    run = cli("compare", copy)
    assert run.status == 1 and "layer 1, ffn_in.weight, backward" in run.out and "row 3, column 2" in run.out


def truncated(path):
    Path(path).write_bytes(Path(path).read_bytes()[:50_000])


def newer(path):
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 3


def incomplete(path):
    with h5py.File(path, "r+") as file:
        del file["tensors/chain/1/forward/ffn.activation"]


def linked(path):
    with h5py.File(path, "r+") as file:
        file["outside"] = h5py.ExternalLink(str(VERSION_1), "/tensors")


def other_weights(path):
    with h5py.File(path, "r+") as file:
        file["fixture/weights/layer.0.key.bias"][0] += 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncated, "not a whole HDF5 file"),
        (newer, "Upgrade bert-parity"),
        (incomplete, "tensors are missing"),
        (linked, "external link"),
        (other_weights, "does not match its hash"),
        (lambda path: edit_header(path, fixture_hash="0" * 64), "another fixture"),
        (lambda path: edit_header(path, dtype="int8"), "header is damaged"),
        (lambda path: edit_header(path, uncertain=3), "header is damaged"),
    ],
)
def test_a_damaged_trace_is_refused(cli, copy, spoil, message):
    spoil(copy)
    run = cli("compare", copy)
    assert run.status == 2 and "copy.h5" in run.err and message in run.err


@pytest.mark.parametrize(
    ("change", "message"), [({"dtype": "float16"}, "dtypes"), ({"dropout": 0.1}, "dropout rates")]
)
def test_traces_of_different_runs_are_refused(cli, copy, change, message):
    edit_header(copy, **change)
    run = cli("compare", VERSION_1, copy)
    assert run.status == 2 and f"different {message}" in run.err


def test_a_full_disk_leaves_the_old_trace_whole(cli, copy, monkeypatch, small):
    def full(source, destination):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(portable, "_copy", full)
    with pytest.raises(portable.InputError, match="No space left"):
        portable.export_trace(portable.Trace(VERSION_1), small, copy)
    assert Path(copy).read_bytes() == VERSION_1.read_bytes() and [path.name for path in Path().iterdir()] == [
        "copy.h5"
    ]


ARRAYS = {
    "hidden": np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32),
    "ids": np.arange(5),
    "loss": np.array(2.5, np.float32),
}


def save(name, arrays):
    if name.endswith(".h5"):
        with h5py.File(name, "w") as file:
            file.update(arrays)
    elif name.endswith(".npy"):
        np.save(name, arrays)  # As reprod_log does.
    else:
        np.savez(name, **arrays)
    return name


@pytest.mark.parametrize("ending", ["npz", "h5", "npy"])
def test_plain_files_are_compared_by_key(cli, ending):
    close = ARRAYS | {"hidden": ARRAYS["hidden"] * np.float32(1 + 1e-6)}
    assert cli("compare", save("a.npz", ARRAYS), save(f"b.{ending}", close)).status == 0
    assert cli("compare", "a.npz", f"b.{ending}", "--rtol", "0", "--atol", "0").status == 1


@pytest.mark.parametrize(
    "change",
    [
        {"hidden": ARRAYS["hidden"] + np.float32(1e-3)},
        {"hidden": ARRAYS["hidden"].T},
        {"ids": np.arange(5) * 2},
        {"loss": np.float32("nan")},
        {"extra": np.ones(2)},
    ],
)
def test_plain_files_that_differ_fail(cli, change):
    run = cli("compare", save("a.npz", ARRAYS), save("b.npz", ARRAYS | change), "--json", "result.json")
    assert run.status == 1 and run.data["targets"][0]["first_divergence"]["tensor"] == next(iter(change))


@pytest.mark.parametrize("array", [np.full(3, np.nan), np.full(3, np.inf), np.zeros((0, 3))])
def test_nan_infinity_and_nothing_do_not_agree_with_themselves(cli, array):
    assert cli("compare", save("a.npz", {"x": array}), "a.npz").status == 1


def test_plain_files_need_a_key_in_common(cli):
    assert (
        cli("compare", save("a.npz", ARRAYS), save("b.npz", {"other": np.ones(2)}), "--common-keys").status
        == 2
    )
    assert cli("compare", "a.npz", save("c.npz", {"ids": np.arange(5)}), "--common-keys").status == 0


@pytest.mark.parametrize(
    ("first", "second"), [(1.0, 2.0), ([1.0, 2.0], [1.0, 3.0]), (np.array([2**60]), np.array([2**60 + 1]))]
)
def test_plain_numbers_and_large_integers_count(cli, first, second):
    assert cli("compare", save("a.npy", ARRAYS | {"x": first}), "a.npy").status == 0
    run = cli("compare", "a.npy", save("b.npy", ARRAYS | {"x": second}))
    assert run.status == 1 and "first x" in run.out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npz", ARRAYS | {"x": np.array(["text"])}),
        ("a.h5", ARRAYS | {"x": "text"}),
        ("a.npy", ARRAYS | {"x": [np.ones(2)]}),
        ("a.npy", {"model": ARRAYS, "x": np.ones(2)}),
    ],
)
def test_an_entry_that_is_not_read_is_not_passed_in_silence(cli, name, content):
    run = cli("compare", save(name, content), name)
    assert run.status == 1 and "x: not read as an array" in run.out
    assert cli("compare", name, name, "--common-keys").status == 0


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_mask_in_dumped_scores_hides_no_difference(cli, fill):
    scores = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
    mask = np.where(np.arange(8) < 3, 0, fill).astype(np.float32)
    first = save("a.npz", {"scores": scores + mask})
    assert cli("compare", first, save("b.npz", {"scores": scores * 1.01 + mask})).status == 1
    assert cli("compare", first, save("c.npz", {"scores": scores + 1e-6 + mask})).status == 0


def test_large_values_that_are_no_mask_set_the_tolerance(cli):
    gradient = np.random.default_rng(0).normal(scale=1e4, size=1000).astype(np.float32)
    assert cli("compare", save("a.npz", {"x": gradient}), save("b.npz", {"x": gradient + 0.2})).status == 0
