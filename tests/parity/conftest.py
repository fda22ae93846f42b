import json
import sys
import zlib  # noqa: F401  Paddle 2.6.2 breaks it unless it is loaded first.
from pathlib import Path
from types import SimpleNamespace

import pytest

from bert_parity.fixtures import BertConfig, InputError, checkpoint_fixture, generate_fixture
from bert_parity.fixtures.scenarios.suite import Suite
from bert_parity.parity import api, check
from bert_parity.parity.cli import main
from bert_parity.parity.pipeline import encoder
from bert_parity.parity.pipeline.scenarios import suite_for
from bert_parity.parity.runners.pool import Pool

sys.path.append(str(Path(__file__).parent))  # For `ports`.


@pytest.fixture(autouse=True)
def default_suite_only_where_marked(request, monkeypatch):
    """It takes ten times as long as the fixture's batch, so other tests get only what they name."""

    def named_only(fixture, settings, lineup):
        return Suite() if settings.scenarios == "default" else suite_for(fixture, settings, lineup)

    if not request.node.get_closest_marker("suite"):
        monkeypatch.setattr(encoder, "suite_for", named_only)


@pytest.fixture
def in_this_process(monkeypatch):
    """Files are run here, where their runtimes are imported already."""
    monkeypatch.setattr(api, "Pool", lambda _, *options: Pool([], *options))


@pytest.fixture(params=["torch", pytest.param("paddle", marks=pytest.mark.paddle)])
def framework(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture(scope="session")
def small():
    """Half the width of the tiny preset, and as able to show faults."""
    return generate_fixture(BertConfig(200, 64, 3, 4, 160, "gelu_erf"), [20, 7, 13], seed=3)


@pytest.fixture
def run(small):
    """A check on the CPU, of the small fixture unless another is given."""
    return lambda *targets, **options: check(*targets, **{"fixture": small, "device": "cpu"} | options)


@pytest.fixture(scope="session")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def pretrained():
    def load(name, **options):
        try:
            return checkpoint_fixture(name, embeddings=True, **options)
        except InputError as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")

    return load


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder. With `--json result.json`, `.data` is that file."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        result = tmp_path / "result.json"
        result.unlink(missing_ok=True)
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert "Traceback" not in out + err
        return SimpleNamespace(
            status=status, out=out, err=err, data=result.exists() and json.loads(result.read_text())
        )

    return run
