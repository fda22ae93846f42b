"""One test for each layer and tensor of a model, and for each scenario:

    @pytest.mark.parity(target="port.py:build", dtype="float32")
    def test_port(parity_case):
        parity_case.check()

The marker takes `check`'s keywords. Every pytest run in the environment loads this file, so it imports
the rest of the package only for tests that use it.
"""

from collections.abc import Callable
from typing import Any

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "parity(target, **options): a case for each tensor and scenario, as parity_case"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "parity_case" not in metafunc.fixturenames:
        return
    from bert_parity.fixtures.core.errors import InputError
    from bert_parity.parity.pytest_cases import cases_for

    marker = metafunc.definition.get_closest_marker("parity")
    if marker is None:
        pytest.fail(
            f"{metafunc.definition.name} takes parity_case. Mark it with @pytest.mark.parity(target=...).",
            pytrace=False,
        )
    try:
        cases = cases_for(metafunc.definition.path.parent, *marker.args, **marker.kwargs)
    except InputError as error:
        raise pytest.Collector.CollectError(f"{metafunc.definition.name}: {error}") from None
    metafunc.parametrize("parity_case", cases, ids=[case.name for case in cases])


@pytest.fixture(name="assert_parity")
def _assert_parity() -> Callable[..., Any]:
    """`bert_parity.parity.assert_parity`: one call that checks a whole model."""
    from bert_parity.parity.api import assert_parity

    return assert_parity
