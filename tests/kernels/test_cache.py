import subprocess
import sys

import pytest

from bert_parity.kernels.cuda.launch import compiler

pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and NVRTC")

SOURCE = compiler.program("reduce")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BERT_PARITY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_start_compiles_nothing(cache, monkeypatch):
    first = compiler.cached_cubin(SOURCE, "sm_80")
    assert compiler.cached_cubin(SOURCE, "sm_90a") != first
    monkeypatch.setattr(compiler, "compile_program", None)
    assert compiler.cached_cubin(SOURCE, "sm_80") == first


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:500], lambda data: b"x" + data[1:]])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    first = compiler.cached_cubin(SOURCE, "sm_80")
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert compiler.cached_cubin(SOURCE, "sm_80") == first
    assert entry.read_bytes() == whole


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, which even root cannot put a folder in")
    monkeypatch.delenv("BERT_PARITY_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert compiler.cached_cubin(SOURCE, "sm_80").startswith(b"\x7fELF")


def test_eight_processes_at_once(cache):
    script = (
        "import sys; from bert_parity.kernels.cuda.launch import compiler as c\n"
        "sys.stdout.buffer.write(c.cached_cubin(c.program('reduce'), 'sm_80'))"
    )
    children = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(8)]
    assert {child.communicate()[0] for child in children} == {compiler.cached_cubin(SOURCE, "sm_80")}
    assert len(list(cache.iterdir())) == 1
