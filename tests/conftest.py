import pytest

from bert_parity.kernels.backends import cuda_problem


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and (problem := cuda_problem()):
        for item in needing:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {problem}"))
