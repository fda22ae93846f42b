"""Targets in processes of their own: ones that go wrong, and a harness that is interrupted."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from bert_parity.parity.core.settings import Settings
from bert_parity.parity.runners import health
from bert_parity.parity.runners.runner import opened
from bert_parity.parity.runners.spec import CannotRun, Job, Target

PORTS = Path(__file__).with_name("ports.py")

MISBEHAVING = """
import os, pathlib, signal, subprocess, sys, time

def raises(config):
    print("about to fail", file=sys.stderr)
    raise KeyError("no such weight")

def segfaults(config):
    os.kill(os.getpid(), signal.SIGSEGV)

def exits(config):
    sys.exit(0)

def vanishes(config):
    os._exit(0)

def killed(config):
    os.kill(os.getpid(), signal.SIGKILL)

def exhausts(config):
    raise MemoryError

def returns_nothing(config):
    pass

def chatters(config):
    for _ in range(200):
        print("." * 2**20)
    folder = pathlib.Path(os.environ["TMPDIR"])
    print(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) // 2**20, "MiB on disk")
    os._exit(3)

def hangs(config):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    with open("pids.tmp", "w") as file:
        print(os.getpid(), child.pid, file=file)
    os.rename("pids.tmp", "pids")
    time.sleep(300)
"""


@pytest.fixture
def bad(tmp_path):
    (tmp_path / "bad.py").write_text(MISBEHAVING)


def ended(pids_file):
    processes = [
        psutil.Process(pid) for pid in map(int, pids_file.read_text().split()) if psutil.pid_exists(pid)
    ]
    _, alive = psutil.wait_procs(processes, timeout=10)
    return all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_each_mishap_is_reported_as_what_it_is_while_the_others_finish(cli, bad):
    pytest.importorskip("torch")
    reasons = {
        "raises": "crashed: KeyError: 'no such weight'",
        "segfaults": "crashed: Segmentation fault",
        "exits": "crashed: SystemExit",
        "vanishes": "ended with exit status 0",
        "killed": "running out of memory",
        "exhausts": "ran out of memory",
        "returns_nothing": "It returned NoneType",
        "missing": "bad.py has no function missing",
    }
    targets = [word for name in reasons for word in ("--target", f"bad.py:{name}")]
    run = cli("check", *targets, "--target", f"{PORTS}:correct", "--device", "cpu", "--json", "result.json")
    *failed, fine = run.data["targets"]
    assert (run.status, fine["status"], fine["backend"]) == (2, "passed", "cpu")
    for target, reason in zip(failed, reasons.values(), strict=True):
        assert target["status"] == "error" and reason in target["reason"]
    assert "about to fail" in run.out and 'bad.py", line 6, in raises' in run.out


def test_only_the_end_of_what_a_target_prints_is_kept(cli, bad, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    options = "--layers", "1", "--device", "cpu", "--json", "result.json"
    output = cli("check", "--target", "bad.py:chatters", *options).data["targets"][0]["output"]
    assert int(output.splitlines()[-1].removesuffix(" MiB on disk")) < 10


def test_a_hung_target_is_ended_with_its_children(cli, bad, tmp_path):
    run = cli("check", "--target", "bad.py:hangs", "--timeout", "12", "--device", "cpu")
    assert run.status == 2 and "hung: timed out after 12 s" in run.out and "in hangs" in run.out
    assert ended(tmp_path / "pids")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_check_leaves_nothing_running(bad, tmp_path, stop):
    (scratch := tmp_path / "scratch").mkdir()
    # A shell may start its background jobs with Ctrl-C ignored.
    code = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += "signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    code += "from bert_parity.parity.cli import main; sys.exit(main())"
    command = [
        sys.executable,
        "-c",
        code,
        "check",
        "--target",
        "bad.py:hangs",
        "--device",
        "cpu",
        "--json",
        "result.json",
    ]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE, text=True
    ) as harness:
        while not (tmp_path / "pids").exists() and harness.poll() is None:
            time.sleep(0.05)
        assert list(scratch.iterdir())
        harness.send_signal(stop)
        assert "Traceback" not in harness.communicate(timeout=30)[1]
    assert ended(tmp_path / "pids") and not (tmp_path / "result.json").exists()
    if stop != signal.SIGKILL:
        assert harness.returncode == 128 + stop and not list(scratch.iterdir())


@pytest.fixture
def without_frameworks(tmp_path):
    """Another interpreter, in which no framework can be imported."""
    (folder := tmp_path / "blocker").mkdir()
    (folder / "sitecustomize.py").write_text(
        "import sys\nsys.modules['torch'] = sys.modules['paddle'] = None\n"
    )
    python = tmp_path / "python"
    python.write_text(
        textwrap.dedent(f"""\
            #!/bin/sh
            PYTHONPATH="{folder}:$PYTHONPATH" exec "{sys.executable}" "$@"
        """)
    )
    python.chmod(0o755)
    return python


@pytest.mark.parametrize(("extra", "status"), [([], 0), (["--require", "paddle-static"], 2)])
def test_a_missing_framework_is_skipped_unless_it_is_required(cli, without_frameworks, extra, status):
    pytest.importorskip("torch")
    run = cli("check", "--python", f"paddle={without_frameworks}", "--layers", "1", "--device", "cpu", *extra)
    assert run.status == status and "skipped: Paddle is not installed" in run.out
    assert "paddle-fused, paddle-static, paddle-stock skipped" in run.out.splitlines()[-1]


@pytest.mark.parametrize(("targets", "status"), [([], "skipped"), (["--target", "torch-fused"], "error")])
def test_a_check_that_compared_nothing_is_an_error(cli, without_frameworks, targets, status):
    run = cli("check", "--python", without_frameworks, *targets, "--device", "cpu", "--json", "result.json")
    assert (run.status, run.data["passed"], run.data["targets"][0]["status"]) == (2, False, status)
    assert "nothing was compared" in run.out


def test_doctor_lists_what_works_and_how_to_mend_the_rest(cli, without_frameworks):
    pytest.importorskip("torch")
    run = cli("doctor", "--python", f"paddle={without_frameworks}", "--json", "result.json")
    parts = {part["part"]: part["status"] for part in run.data["parts"]}
    assert (run.status, parts["torch on cpu"], parts["kernels on numpy"], parts["paddle"]) == (
        0,
        "ok",
        "ok",
        "absent",
    )
    assert "pip install 'bert-parity[paddle]'" in run.out


@pytest.mark.paddle
def test_a_paddle_without_python_ops_skips_the_static_target_and_doctor_says_so(monkeypatch, small):
    paddle = pytest.importorskip("paddle")
    monkeypatch.setattr(paddle, "__version__", "3.2.2")
    monkeypatch.delattr(paddle.static, "register_op", raising=False)
    with pytest.raises(CannotRun, match=r"at least 3\.3, and this is 3\.2\.2"):
        opened(Target("paddle-static"), small, Job(Settings(device="cpu")), None).__enter__()
    assert ("paddle static graphs", health.ABSENT) in [item[:2] for item in health._framework("paddle")]


def test_doctor_finds_kernels_that_give_a_wrong_sum(monkeypatch):
    from bert_parity.kernels.cpu import linear

    monkeypatch.setattr(linear, "_finish", lambda values, epilogue: values * 0)
    result = next(health._kernels())
    assert result.status == health.BROKEN and "a known sum is wrong" in result.detail and result.remedy
