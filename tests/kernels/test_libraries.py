"""Which of NVIDIA's libraries is loaded, and what is said about it."""

import pytest

from bert_parity.kernels.cuda.gemm import cublas
from bert_parity.kernels.cuda.launch import compiler, libraries, runtime

pathfinder = pytest.importorskip("cuda.pathfinder")


@pytest.mark.parametrize("major", [12, 13])
def test_the_wheel_of_the_drivers_major_is_loaded(major, tmp_path, monkeypatch):
    for name in ("cuda_nvrtc/lib/libnvrtc.so.12", "cu13/lib/libnvrtc.so.13"):
        (tmp_path / "nvidia" / name).parent.mkdir(parents=True)
        (tmp_path / "nvidia" / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "driver_major", lambda: major)
    monkeypatch.setattr(libraries.ctypes, "CDLL", str)
    assert libraries.load.__wrapped__("nvrtc") == str(next(tmp_path.rglob(f"*.so.{major}")))


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(runtime, "card", lambda _: runtime.Card(90, 132))
    monkeypatch.setattr(runtime, "current_device", lambda: 0)


def test_a_compiler_that_is_too_new_for_the_driver_is_named(hopper, monkeypatch):
    monkeypatch.setattr(libraries, "driver_major", lambda: 12)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (13, 0))
    assert "install bert-parity[cuda12]" in runtime.cuda_problem.__wrapped__()


@pytest.mark.filterwarnings("error")
def test_a_compiler_that_slows_hopper_is_named(hopper, monkeypatch):
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (12, 8))
    with pytest.raises(UserWarning, match=r"NVRTC 12\.8 .*>=12\.9"):
        runtime.load_programs([], 0)


def test_a_missing_cublaslt_is_said(monkeypatch):
    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(libraries, "load", missing)
    with pytest.warns(UserWarning, match="slower products"):
        assert not cublas.is_installed.__wrapped__()
