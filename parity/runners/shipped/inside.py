"""Looking inside a graph: recording its tensors, feeding its layers alone, and comparing its weights."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bert_parity.fixtures.core.errors import some_of
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.probes import probe_fixture
from bert_parity.parity.core.tensors import CHAIN, EMBEDDINGS, FORWARD, PROBE, ROUNDED, WEIGHTS, Key
from bert_parity.parity.core.trace import PADDING, Trace
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.shipped import stored
from bert_parity.parity.runners.shipped.locate import Layout
from bert_parity.parity.runners.shipped.program import Arrays, Graph, ancestors


def layer_input(fixture: Fixture, feeds: Trace | None, layer: int) -> np.ndarray:
    """[B, S, H]: the reference's input to a layer, with the fixture's padding."""
    padded = fixture.hidden_states.copy()
    if layer and feeds:
        padded[fixture.mask == 1] = feeds.read(CHAIN, Key(layer, FORWARD, "input"))
    return padded


def record_tensors(graph: Graph, layout: Layout, run: Run, arrays: Arrays) -> np.ndarray | None:
    """The layers start from the fixture's hidden states, as every target's do, or each from its feed.

    Returns what the graph itself computed as the first layer's input.
    """
    edges, inner = layout.edges, layout.inner
    if not edges:
        return None
    inputs = range(min(len(edges), run.depth))
    fed: dict[str, np.ndarray] = {}
    for layer in inputs if run.feeds else () if run.case == ROUNDED else inputs[:1]:
        fed |= edges[layer].filled(layer_input(run.fixture, run.feeds, layer))
    wanted = dict.fromkeys(place.tensor for place in (*edges, *inner.values()) if place.tensor not in arrays)
    found = {**arrays, **graph.tensors(arrays, list(wanted), fed)}
    for layer, place in enumerate(edges):
        if layer:
            run.put(Key(layer - 1, FORWARD, "output"), place.rows(found[place.tensor]))
        if layer < run.depth:
            given = fed.get(place.tensor, found[place.tensor])
            run.put(Key(layer, FORWARD, "input"), place.rows(given))
            if (padding := place.arrangement.padding(given)) is not None:
                run.put(Key(layer, FORWARD, PADDING), padding)
    for key, place in inner.items():
        run.put(key, place.rows(found[place.tensor]))
    return edges[0].rows(found[edges[0].tensor])


def record_probe(graph: Graph, layout: Layout, chain: Run, arrays: Arrays) -> bool:
    """The run in which each norm's eps matters. False if the graph's weights cannot be scaled for it."""
    fixture, precision, edges = chain.fixture, chain.job.settings.precision, layout.edges
    probe = probe_fixture(fixture, precision)
    pairs = [(array, probe.weights[name]) for name, array in fixture.weights.items()]
    if (
        len(edges) <= chain.depth
        or (constants := stored.exchanged(graph.constants, pairs, precision)) is None
    ):
        return False
    # The probe has only the first sequences, and the layout is of the whole batch.
    hidden, tokens = np.resize(probe.hidden_states, fixture.hidden_states.shape), int(probe.mask.sum())
    places = {Key(layer, FORWARD, "output"): edge for layer, edge in enumerate(edges[1:])} | dict(
        layout.inner
    )
    wanted = dict.fromkeys(place.tensor for place in places.values())
    found = graph.tensors(arrays, list(wanted), edges[0].filled(precision.store(hidden)) | constants)
    for key, place in places.items():
        chain.writer.write(PROBE, key, place.rows(found[place.tensor])[:tokens])
    for layer, edge in enumerate(edges[1 : chain.depth], start=1):  # A wrong mask lets these rows in.
        if (padding := edge.arrangement.padding(found[edge.tensor])) is not None:
            chain.writer.write(PROBE, Key(layer, FORWARD, PADDING), padding[: probe.mask.size - tokens])
    return True


def names_in_graph(layout: Layout, fixture: Fixture) -> dict[str, str]:
    """For `Header.modules`. A graph has no modules, so each is called after the tensor that it writes."""
    roles = {role.writes: role.name for role in fixture.architecture.layer_roles}
    names = {f"{key.layer}.{roles.get(key.name, key.name)}": at.tensor for key, at in layout.inner.items()}
    return names | {str(layer): edge.tensor for layer, edge in enumerate(layout.edges[1:])}


def parameters_of(fixture: Fixture, with_pooler: bool = True) -> dict[Key, np.ndarray]:
    """A parameter that several layers share is there for each."""
    depth = fixture.config.num_hidden_layers
    layers = ((layer, fixture.layer_weights(layer)) for layer in range(depth))
    parameters = {Key(layer, FORWARD, name): array for layer, held in layers for name, array in held.items()}
    outer = {Key.of_parameter(name, FORWARD, depth): array for name, array in fixture.outer_weights.items()}
    return parameters | {key: array for key, array in outer.items() if with_pooler or key.layer != depth}


class _Part(NamedTuple):
    """The embeddings, a layer or the pooler. `is_right` is None where the graph does not show it apart."""

    layer: int
    constants: Arrays
    is_right: bool | None


def record_weights(
    graph: Graph, layout: Layout, chain: Run, parameters: Mapping[Key, np.ndarray]
) -> list[str]:
    """Record the stored weights that are not the checkpoint's, and say which could not be compared.

    An exporter may fold one parameter into another. So a parameter that is merely absent counts only in a
    part that gives wrong results, and only if no right part lacks it too.
    """
    parts, precision = list(_parts(graph, layout, chain.depth)), chain.job.settings.precision
    # A final norm counts with the last layer, but lies beyond that layer's end.
    parameters = {
        key: array
        for key, array in parameters.items()
        if not (key.name.startswith("final_norm.") and any(stored.holding(graph.constants, array, precision)))
    }
    results = [
        stored.differing(
            part.constants,
            {key.name: array for key, array in parameters.items() if key.layer == part.layer},
            precision,
        )
        for part in parts
    ]
    folded = {
        name for part, found in zip(parts, results, strict=True) if part.is_right for name in found.missing
    }
    absent: dict[str, None] = {}
    for part, found in zip(parts, results, strict=True):
        wrong = found.altered | {
            name: array
            for name, array in found.replaced.items()
            if part.is_right is False and name not in folded
        }
        for name, array in wrong.items():
            chain.writer.write(WEIGHTS, Key(part.layer, FORWARD, name), array)
        telling = (name for name in found.missing if np.ptp(parameters[Key(part.layer, FORWARD, name)]))
        absent |= dict.fromkeys(name for name in telling if name not in wrong)
    return [f"the stored values of {some_of(list(absent))}, which it does not hold as they are"] * bool(
        absent
    )


def _parts(graph: Graph, layout: Layout, depth: int) -> Iterator[_Part]:
    edges = [place.tensor for place in layout.edges]
    for layer in range(EMBEDDINGS, depth + 1):
        if layer + 1 < len(edges):
            read = _constants_read(graph, edges[layer + 1], edges[layer] if layer >= 0 else None)
            yield _Part(layer, read, layout.right[layer + 1])
        else:
            yield _Part(layer, graph.constants, None)


def _constants_read(graph: Graph, end: str, start: str | None) -> dict[str, np.ndarray]:
    read = ancestors(graph.reads, [end], [start] if start else [])
    return {name: array for name, array in graph.constants.items() if name in read}
