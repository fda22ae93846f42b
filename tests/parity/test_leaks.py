"""A check that runs in the caller's process, as under pytest, keeps nothing once its report is dropped."""

import gc

import pytest
from ports import port
from whole_ports import whole_port

from bert_parity.parity.core.trace import TraceWriter


def writers_alive():
    """Every run refers to its writer, so whatever outlives a check holds one of these."""
    gc.collect()
    return sum(type(item) is TraceWriter for item in gc.get_objects())


@pytest.mark.parametrize("build", [port, whole_port])
def test_an_encoder(run, framework, build):
    before = writers_alive()
    assert run(build(framework)).passed
    assert writers_alive() == before


def test_any_other_model(run, framework, small):
    def build():
        return port(framework)(small.config.replace(num_hidden_layers=1))

    before = writers_alive()
    inputs = small.hidden_states, small.mask
    assert run(build, reference=build, inputs=inputs, fixture=None, scenarios="fixture").passed
    assert writers_alive() == before
