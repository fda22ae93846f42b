"""One encoder layer, in training and in inference, beside every peer."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks import peers
from benchmarks.case import FLOOR, OURS, Case, Goal
from benchmarks.verification import DROPOUT_KEY, oracle_results, require_close
from benchmarks.workloads import (
    DROPOUT,
    Batch,
    describe,
    lengths_of,
    loaded,
    model_fixture,
    random,
    training_step,
)
from bert_parity.encoders.pytorch import BertEncoder
from bert_parity.fixtures import Fixture
from bert_parity.kernels.backends import use_backend

PADDED, PORTABLE = f"{OURS}, padded input", f"{OURS}, portable kernels"
HUGGING_FACE, COMPILED_HUGGING_FACE = "Hugging Face", "Hugging Face, compiled"
UNPADDED, COMPILED_UNPADDED = "unpadded FlashAttention-2", "unpadded FlashAttention-2, compiled"
STOCK = "nn.TransformerEncoder"


class Entrant(NamedTuple):
    """`call(module, x)` gives the output for the packed or the padded input."""

    module: Any
    call: Callable[..., torch.Tensor]
    packed: bool
    backend: str = "auto"

    def step(self, batch: Batch, backward: bool, **options: Any) -> Callable[[], tuple[torch.Tensor, ...]]:
        x, upstream = (
            (batch.packed, batch.packed_gradient) if self.packed else (batch.padded, batch.padded_gradient)
        )

        def forward() -> torch.Tensor:
            return self.call(self.module, x, **options)

        train = training_step(forward, [x, *self.module.parameters()], upstream)

        def step() -> tuple[torch.Tensor, ...]:
            with use_backend(self.backend), torch.set_grad_enabled(backward):
                return train() if backward else (forward(),)

        return step


def entrants(fixture: Fixture, batch: Batch, dtype: str, training: bool) -> dict[str, Entrant]:
    def build(module: Any) -> Any:
        return loaded(module, fixture, dtype).train(training)

    config = fixture.config
    ours, hugging_face = build(BertEncoder(config)), build(peers.hugging_face_encoder(config))
    unpadded = build(peers.UnpaddedEncoder(config))
    # With nothing to hide, each is spared its mask.
    mask = None if batch.is_full else batch.mask
    visible, hidden = (None, None) if batch.is_full else (batch.keep[:, None, None], ~batch.keep)

    def call_ours(module: Any, x: torch.Tensor, **options: Any) -> torch.Tensor:
        if x.dim() == 2:
            return module.forward_packed(x, batch.offsets, **options)[-1]
        return module(x, mask, False, **options)[-1]

    def call_hugging_face(module: Any, x: torch.Tensor) -> torch.Tensor:
        return module(x, visible).last_hidden_state

    def call_unpadded(module: Any, x: torch.Tensor) -> torch.Tensor:
        return module(x, batch.offsets, batch.longest)

    found = {
        OURS: Entrant(ours, call_ours, packed=True),
        PADDED: Entrant(ours, call_ours, packed=False),
        PORTABLE: Entrant(ours, call_ours, packed=True, backend="cuda-portable"),
        HUGGING_FACE: Entrant(hugging_face, call_hugging_face, packed=False),
        COMPILED_HUGGING_FACE: Entrant(
            torch.compile(hugging_face, dynamic=False), call_hugging_face, packed=False
        ),
        UNPADDED: Entrant(unpadded, call_unpadded, packed=True),
        COMPILED_UNPADDED: Entrant(copy.deepcopy(unpadded).compile_layers(), call_unpadded, packed=True),
    }
    if not training:
        stock = build(peers.stock_encoder(config))
        found[STOCK] = Entrant(stock, lambda module, x: module(x, src_key_padding_mask=hidden), packed=False)
    return found


def _bare_products(rows: int, width: int, dtype: str, training: bool) -> Callable[[], Any]:
    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    operands = [
        (
            random(dtype, rows, inputs),
            random(dtype, outputs, inputs, scale=inputs**-0.5),
            random(dtype, rows, outputs),
        )
        for inputs, outputs in shapes
    ]
    return lambda: [(x @ w.T, d @ w, d.T @ x) if training else x @ w.T for x, w, d in operands]


def verify(fixture: Fixture, batch: Batch, dtype: str, field: dict[str, Entrant], training: bool) -> None:
    """Ours are checked as timed. A peer's dropout masks are unknown, so in training it is checked without
    them, uncompiled; the compiled form is checked in inference."""
    plain = oracle_results(fixture, dtype, backward=training)
    dropped = oracle_results(fixture, dtype, DROPOUT) if training else plain
    for name, entrant in field.items():
        if name.startswith(OURS):
            results, expected = entrant.step(batch, training, dropout_key=DROPOUT_KEY)(), dropped
        elif training and name.endswith("compiled"):
            continue
        else:
            entrant.module.eval()
            results, expected = entrant.step(batch, training)(), plain
            entrant.module.train(training)
        require_close(name, [batch.real_rows(result) for result in results[: len(expected)]], expected)


def _goals(model: str, lengths: str, training: bool) -> list[Goal]:
    required = model == "large"
    work, target = ("Layer training step", 1.25) if training else ("Layer inference", 1.2)
    goals = [
        Goal(work, target if required else None),
        Goal(f"{work}, portable kernels", 1.0 if required else None, PORTABLE),
    ]
    if training and lengths == "wikipedia" and required:
        goals += [
            Goal(
                "Layer training step, against compiled Hugging Face",
                2.5,
                OURS,
                (COMPILED_HUGGING_FACE,),
            ),
            Goal(
                "Layer training step, padded input, against eager Hugging Face", 2.0, PADDED, (HUGGING_FACE,)
            ),
        ]
    return goals


def cases(model: str, lengths: str, dtype: str) -> list[Case]:
    fixture = model_fixture(model, lengths_of(lengths))
    batch = Batch(fixture, dtype)

    def case(training: bool) -> Case:
        field = entrants(fixture, batch, dtype, training)
        contenders: dict[str, Any] = {name: entrant.step(batch, training) for name, entrant in field.items()}
        contenders[f"{FLOOR}: cuBLAS products"] = _bare_products(*batch.packed.shape, dtype, training)

        def check() -> None:
            verify(
                fixture, batch, dtype, {name: field[name] for name in field if name in contenders}, training
            )

        return Case(
            f"BERT-{model}, {describe(lengths)}", dtype, _goals(model, lengths, training), contenders, check
        )

    return [case(training=True), case(training=False)]
