"""The package as a user gets it. The tests marked `install` take minutes and need a package index."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from bert_parity.fixtures import InputError, checkpoint_fixture, load_fixture

ROOT = Path(__file__).parents[1]
FOLDERS = ("kernels", "fixtures", "encoders", "parity")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TARGETS = {
    "torch": {"torch-fused", "torch-stock"},
    "paddle": {"paddle-fused", "paddle-static", "paddle-stock"},
}


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the source, so that the build neither sees nor leaves anything in the checkout."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    pytest.importorskip("setuptools", minversion="70.1")
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(source, folder / "source")
    code = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    run(sys.executable, "-c", code, cwd=folder / "source")
    (file,) = folder.glob("*.whl")
    return file


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    files = [file for folder in FOLDERS for file in (source / folder).rglob("*") if file.is_file()]
    expected = {f"bert_parity/{file.relative_to(source).as_posix()}" for file in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {f"bert_parity/{folder}/py.typed" for folder in FOLDERS} <= expected
    assert any(name.endswith(".cu") for name in expected)


class Environment:
    """A new virtual environment, outside the checkout."""

    def __init__(self, folder):
        self.folder, self.extras = folder, set()
        run(sys.executable, "-m", "venv", "env", cwd=folder)

    def run(self, program, *arguments):
        return run(self.folder / "env" / "bin" / program, *arguments, cwd=self.folder)

    def check(self, *options):
        """Every target of the installed frameworks passes, and the others are skipped."""
        self.run("bert-parity", "check", "--json", "report.json", *options)
        rows = json.loads((self.folder / "report.json").read_text())["targets"]
        assert {row["name"]: row["status"] for row in rows} == {
            name: "passed" if framework in self.extras else "skipped"
            for framework, names in TARGETS.items()
            for name in names
        }

    def add(self, extras, url, *pins):
        self.run("pip", "install", "--no-compile", f"bert-parity[{extras}] @ {url}", *pins)
        self.extras.update(extras.split(","))
        self.check("--preset", "tiny")

    def check_a_tokenizer_of_transformers_5(self):
        """It writes merges as pairs, which tokenizers reads from 0.20 on."""
        transformers, folder = pytest.importorskip("transformers"), self.folder / "roberta"
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", "a", "Ġa"]
        tokenizer = transformers.RobertaTokenizer(
            {piece: at for at, piece in enumerate(pieces)}, [("Ġ", "a")]
        )
        tokenizer.save_pretrained(folder)
        config = transformers.RobertaConfig(hidden_size=12, intermediate_size=8, num_hidden_layers=1)
        transformers.RobertaModel(config).save_pretrained(folder)
        (self.folder / "text.txt").write_text("a a")
        self.run("bert-parity", "fixture", "roberta.h5", "--checkpoint", "roberta", "--text", "text.txt")
        assert load_fixture(self.folder / "roberta.h5").tokens.input_ids.tolist() == [[0, 6, 7, 2]]

    def check_a_published_model(self):
        try:
            expected = checkpoint_fixture(MINILM, layers=1).tokens.input_ids
        except InputError as error:
            if "Hub did not serve it" not in str(error):
                raise
            pytest.skip(f"all else passed, but {error}")
        self.check("--checkpoint", MINILM, "--layers", "1")
        self.run("bert-parity", "fixture", "minilm.h5", "--checkpoint", MINILM, "--layers", "1")
        assert load_fixture(self.folder / "minilm.h5").tokens.input_ids.tolist() == expected.tolist()


@pytest.fixture
def fresh(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "env")  # Gigabytes, which pytest would keep.


@pytest.mark.install
def test_the_wheel_with_the_newest_libraries(fresh, wheel):
    fresh.add("paddle", wheel.as_uri())
    fresh.check_a_published_model()


@pytest.mark.install
def test_a_git_url_with_one_framework_and_then_both(fresh):
    # Older releases of pip take `name @ URL` only if the URL has a host.
    url = ROOT.as_uri().replace("file://", "git+file://localhost")
    fresh.add("torch", url)
    fresh.add("paddle", url)
    fresh.check_a_published_model()


@pytest.mark.install
def test_the_lowest_versions_that_are_declared(fresh, wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lowest = [
        requirement.split(",")[0].replace(">=", "==")
        for requirement in (*project["dependencies"], *extras["torch"], *extras["paddle"])
    ]
    fresh.add("torch,paddle", wheel.as_uri(), *lowest)
    fresh.check_a_tokenizer_of_transformers_5()
    fresh.check_a_published_model()


@pytest.mark.install
@pytest.mark.parametrize("major", [12, 13])
def test_pytorch_resolves_with_the_extra_for_each_cuda(fresh, wheel, major):
    requirement = f"bert-parity[torch,cuda{major}] @ {wheel.as_uri()}"
    fresh.run("pip", "install", "--dry-run", "--report", "plan.json", requirement)
    plan = json.loads((fresh.folder / "plan.json").read_text())["install"]
    versions = {each["metadata"]["name"].lower(): each["metadata"]["version"] for each in plan}
    assert {"torch", f"cupy-cuda{major}x"} <= versions.keys()
    assert versions["cuda-bindings"].startswith(f"{major}.")
