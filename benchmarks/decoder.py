"""FasterTransformer's decoder over a whole generation, beside the plain reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cupy
import torch

from benchmarks.case import OURS, Case, Goal
from bert_parity.encoders.compat.decoder_weights import NAMES
from bert_parity.encoders.pytorch import decoder
from bert_parity.fixtures.model.precision import FLOAT16
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.oracle.arithmetic import Exact, Honest
from bert_parity.parity.replacements.decoder import Decoder
from bert_parity.parity.replacements.replacement import for_oracle
from bert_parity.parity.verdict.allowance import expect

LAYERS, HEADS, HEAD_SIZE = 6, 8, 64
EAGER, GRAPHED = "ONMTDecoder", "ONMTDecoder in a CUDA graph"


def _graphed(generate: Callable[[], Sequence[torch.Tensor]]) -> Callable[[], Sequence[torch.Tensor]]:
    """All steps as one graph, which leaves the reference no work on the host at all."""
    generate()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = generate()

    def replay() -> Sequence[torch.Tensor]:
        graph.replay()
        return outputs

    return replay


def _case(batch: int, length: int) -> Case:
    subject = Decoder(batch, length, HEADS, HEAD_SIZE, LAYERS)
    given = replace(subject, steps=1).inputs(Settings("float16"), cupy)
    on_card = {name: torch.tensor(array, device="cuda") for name, array in given.items()}
    memory, first, lengths = on_card["memory"].half(), on_card["free"][0].half(), on_card["lengths"]
    weights = decoder.DecoderWeights(LAYERS, subject.width)
    weights.w = [[on_card[f"{layer}.{name}"] for name in NAMES] for layer in range(LAYERS)]
    weights.to_half()
    fused = decoder.CustomDecoder(LAYERS, HEADS, HEAD_SIZE, weights, True)
    plain = decoder.ONMTDecoder(LAYERS, HEADS, HEAD_SIZE, weights)
    padding = ~decoder.sequence_mask(lengths, length)[:, None]

    def ours() -> list[torch.Tensor]:
        outputs, caches = [first], decoder.init_op_cache(LAYERS, batch, 1, length, subject.width, True)
        for _ in range(length):
            output, *caches = fused(outputs[-1], memory, lengths, *caches)
            outputs.append(output)
        return outputs[1:]

    @torch.no_grad()
    def reference() -> list[torch.Tensor]:
        outputs, cache = [first], decoder.init_onmt_cache(LAYERS, memory)
        for step in range(length):
            outputs.append(plain(outputs[-1], memory, padding, cache, step))
        return outputs[1:]

    contenders: dict[str, Callable[[], Any]] = {OURS: ours, EAGER: reference, GRAPHED: _graphed(reference)}

    # Made while the other suites prepare too, since the oracle and the eager reference take seconds.
    exact, honest = (
        subject.generate(for_oracle(given, count, "float16", cupy), count, "free")[0]
        for count in (Exact(), Honest(FLOAT16))
    )
    expected = [expect(*pair, FLOAT16) for pair in zip(exact, honest, strict=True)]
    eager_outputs = reference()

    def verify() -> None:
        for name, generate in contenders.items():
            outputs = torch.stack(eager_outputs if name == EAGER else generate()).cpu().numpy()
            for step, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
                comparison = wanted.compare(name, Key(0, FORWARD, "output"), output)
                if not comparison.passed:
                    raise AssertionError(f"step {step} of {name} errs by {comparison.ratio:.3g} allowances")

    goals = [
        Goal("Decoder, against its eager reference", 5.0, against=(EAGER,)),
        Goal("Decoder, against its reference in a CUDA graph", 1.2, against=(GRAPHED,)),
    ]
    return Case(
        f"{LAYERS} layers, batch {batch}, {length} steps",
        "float16",
        goals,
        contenders,
        verify,
        slow=(EAGER,),
    )


def cases(length: str) -> list[Case]:
    return [_case(batch, int(length)) for batch in (1, 32, 128)]
