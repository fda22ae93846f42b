"""All of BERT-base on small batches, where launching kernels is most of the time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks import peers
from benchmarks.case import OURS, Case, Goal
from benchmarks.suites import DTYPES
from benchmarks.verification import oracle_results, require_close
from benchmarks.workloads import Batch, loaded, model_fixture
from bert_parity.encoders.pytorch import BertEncoder

LENGTH, LAYERS = 128, 12
GRAPHED = "Hugging Face in a CUDA graph"


def _graphed(forward: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()

    def replay() -> torch.Tensor:
        graph.replay()
        return output

    return replay


def _case(sequences: int, dtype: str) -> Case:
    fixture = model_fixture("base", [LENGTH] * sequences, LAYERS)
    x = Batch(fixture, dtype).padded.detach()
    ours, hugging_face, stock = (
        loaded(build(fixture.config), fixture, dtype).eval().requires_grad_(False)
        for build in (BertEncoder, peers.hugging_face_encoder, peers.stock_encoder)
    )
    replay = ours.capture(x)
    contenders: dict[str, Callable[[], Any]] = {
        OURS: lambda: replay(x),
        f"{OURS}, eager": lambda: ours(x, None, False)[-1],
        "Hugging Face": lambda: hugging_face(x).last_hidden_state,
        "nn.TransformerEncoder": lambda: stock(x),
    }
    contenders[GRAPHED] = _graphed(contenders["Hugging Face"])

    def verify() -> None:
        expected = oracle_results(fixture, dtype, backward=False)
        for name, step in contenders.items():
            require_close(name, [step()], expected)

    goal = Goal("Replayed inference, against Hugging Face in a CUDA graph", 1.2, against=(GRAPHED,))
    return Case(f"BERT-base, {LAYERS} layers, {sequences} x {LENGTH}", dtype, [goal], contenders, verify)


def cases() -> list[Case]:
    return [_case(sequences, dtype) for sequences in (1, 8) for dtype in DTYPES]
