import sys
from pathlib import Path

import pytest

from bert_parity.parity import check

pytest.importorskip("torch")
sys.path.append(str(Path(__file__).parent))  # For `stock` and `zoo`.


@pytest.fixture
def against():
    """The report on one target, on the check's own batch unless scenarios are named."""

    def run(reference, target, **options):
        return check(target, reference=reference, **{"scenarios": "fixture", "device": "cpu"} | options)

    return run
