"""MLPerf's whole step on BERT-large through `BertForPreTraining` and `Lamb`, and inference in FP8."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch

from benchmarks.case import FLOAT8, FLOOR, OURS, Case, Goal
from benchmarks.everyday.race import ROUNDS, Contender, Race
from benchmarks.pretraining_batches import LARGE, padded_batch, wikipedia_batch
from benchmarks.pretraining_peer import UNPADDED, UnpaddedPreTraining, with_joined_projections
from benchmarks.workloads import BATCH, LENGTH
from bert_parity.encoders.pretraining.batch import PaddedBatch
from bert_parity.encoders.pytorch import BertEncoder, BertForPreTraining, Lamb
from bert_parity.kernels.core.sequences import bucket
from bert_parity.parity.verdict.allowance import OVERALL_FACTOR

AUTOCAST = f"{UNPADDED}, float32 residuals"
PRODUCTS, FLOAT8_PRODUCTS = f"{FLOOR}: cuBLAS products", f"{FLOOR}: cuBLAS products in FP8"
RECORD_BATCH = 224  # About 57,000 tokens, as in MLPerf's fastest run on an H100.
STEPS, WARM_UP = 6, 3
_COARSER = {OURS: 1, FLOAT8: 16}  # E4M3 has four bits fewer than bfloat16.


def training_step(model: BertForPreTraining) -> Callable[[PaddedBatch], torch.Tensor]:
    matrices, vectors = ([x for x in model.parameters() if x.ndim == rank] for rank in (2, 1))
    optimizer = Lamb([{"params": matrices}, {"params": vectors, "weight_decay": 0}], 1e-5)

    def step(batch: PaddedBatch) -> torch.Tensor:
        model(*batch)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer.grad_norm

    return step


def _bare_products(dtype: torch.dtype) -> Callable[[PaddedBatch], torch.Tensor]:
    """Only the layers' products, forward and backward, on operands that lie ready in the best layout."""
    width, wide = LARGE.hidden_size, LARGE.intermediate_size
    numbers, one = torch.randn(BATCH * LENGTH * wide, device="cuda").to(dtype), torch.ones((), device="cuda")

    def multiply(rows: int, columns: int, depth: int) -> torch.Tensor:
        a, b = numbers[: rows * depth].view(rows, depth), numbers[-columns * depth :].view(columns, depth).T
        if dtype == torch.bfloat16:
            return a @ b
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    def step(batch: PaddedBatch) -> torch.Tensor:
        tokens = bucket(int(batch.mask.sum()))
        dense_layers = (width, 3 * width), (width, width), (width, wide), (wide, width)
        for inputs, outputs in dense_layers * LARGE.num_hidden_layers:
            multiply(tokens, outputs, inputs)
            multiply(tokens, inputs, outputs)
            d_weight = multiply(outputs, inputs, tokens)
        return d_weight

    return step


def _verify(model: BertForPreTraining, peer: UnpaddedPreTraining) -> None:
    """Our float32 gives the gradients. The peer must be near them, and its error is our allowance."""
    batch, model = padded_batch(np.array([512, 300, 77, 130]), 0), copy.deepcopy(model).eval()

    def gradients(loss: torch.Tensor, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        found = with_joined_projections(
            dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))
        )
        return torch.cat([found[name].flatten() for name in peer.weights])

    def ours(dtype: str) -> torch.Tensor:
        model.compute_dtype = dtype
        return gradients(model(*batch)[0], dict(model.named_parameters()))

    exact = ours("float32")
    honest = (gradients(peer.loss(batch, timed=False), peer.weights) - exact).norm()
    if not honest < 2**-4 * exact.norm():
        raise AssertionError(f"the peer's gradients are {honest / exact.norm():.3g} from ours in float32")
    for name, dtype in ((OURS, "bfloat16"), (FLOAT8, "float8")):
        if not (ratio := (ours(dtype) - exact).norm() / (OVERALL_FACTOR * _COARSER[name] * honest)) <= 1:
            raise AssertionError(f"the gradients of {name} err by {ratio:.3g} allowances")


def training_cases() -> list[Case]:
    with torch.device("cuda"):
        model = BertForPreTraining(LARGE, compute_dtype="bfloat16")
    in_float8 = copy.deepcopy(model)
    in_float8.compute_dtype = "float8"
    peers = {UNPADDED: UnpaddedPreTraining(model, LARGE), AUTOCAST: UnpaddedPreTraining(model, LARGE, False)}
    _verify(model, peers[UNPADDED])
    steps = {OURS: training_step(model), FLOAT8: training_step(in_float8)}
    steps |= {name: peer.step for name, peer in peers.items()}
    steps |= {PRODUCTS: _bare_products(torch.bfloat16), FLOAT8_PRODUCTS: _bare_products(torch.float8_e4m3fn)}
    race = Race({name: Contender(step, wikipedia_batch) for name, step in steps.items()}, STEPS, WARM_UP)
    torch.cuda.empty_cache()

    def tokens_a_second() -> list[float]:
        torch.cuda.empty_cache()
        draw = functools.cache(functools.partial(wikipedia_batch, sequences=RECORD_BATCH))
        contender = Contender(steps[FLOAT8], draw)
        contender.run(range(WARM_UP))
        rounds = (np.arange(ROUNDS * STEPS) + WARM_UP).reshape(ROUNDS, STEPS).tolist()
        return [
            np.mean([draw(seed).mask.sum() for seed in seeds]) / contender.run(seeds)[0] for seeds in rounds
        ]

    goals = [
        Goal("MLPerf's step in bfloat16", 1.6),
        Goal("MLPerf's step in FP8", 2.0, FLOAT8),
        Goal("MLPerf's step in bfloat16, against plain autocast", None, OURS, (AUTOCAST,)),
        Goal("MLPerf's step in FP8, against plain autocast", None, FLOAT8, (AUTOCAST,)),
        Goal("MLPerf's step in bfloat16, share that its products alone would take", None, OURS, (PRODUCTS,)),
        Goal(
            "MLPerf's step in FP8, share that its products alone would take", None, FLOAT8, (FLOAT8_PRODUCTS,)
        ),
    ]
    timed = {name: functools.partial(race.samples, name) for name in race.contenders}
    record = [Goal("MLPerf's step in FP8, real tokens a second", ours=FLOAT8, least=300_000)]
    workloads = (
        f"BERT-large, {count} x {LENGTH}, Wikipedia, fresh batches" for count in (BATCH, RECORD_BATCH)
    )
    return [
        Case(next(workloads), "bfloat16", goals, timed, None, "own", unavailable=race.unavailable),
        Case(next(workloads), "float8", record, {FLOAT8: tokens_a_second}, None, "own", "tokens/s"),
    ]


def _inference_case(encoders: Mapping[str, BertEncoder], sequences: int) -> Case:
    hidden = torch.randn(sequences, LENGTH, LARGE.hidden_size, device="cuda", dtype=torch.float16)

    def draw(seed: int) -> torch.Tensor:
        return torch.tensor(wikipedia_batch(seed, sequences).mask, device="cuda")

    @torch.inference_mode()
    def encode(name: str, mask: torch.Tensor) -> torch.Tensor:
        return encoders[name](hidden, mask, False)[-1]

    def verify() -> None:
        """Each layer may add one rounding to E4M3, and independent errors add in squares."""
        expected, found = (encode(name, draw(0)).float() for name in (OURS, FLOAT8))
        if not (error := (found - expected).norm() / expected.norm()) < 2**-4 * LARGE.num_hidden_layers**0.5:
            raise AssertionError(f"FP8's output is {error:.3g} from float16's")

    race = Race(
        {name: Contender(functools.partial(encode, name), draw) for name in encoders}, STEPS, 2 * STEPS
    )
    timed = {name: functools.partial(race.samples, name) for name in encoders}
    goals = [Goal("Inference in FP8, against our float16", 1.3, FLOAT8, (OURS,))]
    workload = f"BERT-large, {sequences} x {LENGTH}, Wikipedia, fresh batches"
    return Case(workload, "float8", goals, timed, verify, "own")


def inference_cases() -> list[Case]:
    with torch.device("cuda"):
        encoders = {OURS: BertEncoder(LARGE).half().eval()}
    encoders[FLOAT8] = copy.deepcopy(encoders[OURS])
    encoders[FLOAT8].compute_dtype = "float8"
    return [_inference_case(encoders, sequences) for sequences in (BATCH, RECORD_BATCH)]
