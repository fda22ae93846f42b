"""Launches lamb.cu."""

from __future__ import annotations

from ctypes import sizeof

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.weights import (
    CLIP_EPS,
    GROWTH_STEPS,
    GradientRule,
    LambCounters,
    LambSettings,
    LambTensor,
)
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.jobs import Job, jobs_struct, launch_jobs
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import FLOAT, INT, POINTER, fields_of, struct
from bert_parity.kernels.cuda.training.weight_copies import THREADS, WEIGHT_COPY, pack_weight

_JOB = struct(
    "Job",
    weight=WEIGHT_COPY,
    **fields_of(POINTER, "gradient", "mean", "variance", "gradient_squares", "squares"),
    **fields_of(POINTER, "decision", "steps", "loss_scale", "settings"),
    blocks=INT,
)
_JOBS = jobs_struct(_JOB)
_SETTINGS = struct("Settings", **fields_of(FLOAT, *LambSettings._fields))
_DECIDE_PARAMETERS = struct(
    "DecideParameters",
    **fields_of(POINTER, "gradient_squares", "decision", "norm"),
    **fields_of(POINTER, "steps", "loss_scale", "steps_since_overflow"),
    **fields_of(FLOAT, "max_norm", "clip_eps"),
    **fields_of(INT, "count", "passes", "scaled", "growth_steps"),
)
_PROGRAM = program("lamb", _JOBS, _SETTINGS, _DECIDE_PARAMETERS)
_GRADIENT_SQUARES, _MOMENTS, _UPDATE = (
    Kernel(_PROGRAM, f"lamb_{entry}", THREADS, starts_early=True)
    for entry in ("gradient_squares", "moments", "update")
)
_DECIDE = Kernel(_PROGRAM, "lamb_decide", 1024, starts_early=True)
_MOST_BLOCKS = 1024  # for one parameter. Each block of the update adds up all their partial sums.


def step(
    queue: Queue,
    rule: GradientRule,
    settings: Buffer,
    *,
    tensors: tuple[LambTensor, ...],
    counters: LambCounters,
    norm: Buffer,
) -> None:
    weights = [pack_weight(tensor.weight) for tensor in tensors]
    counts = [min(weight.tiles, _MOST_BLOCKS) for weight in weights]
    gradient_squares, squares = (queue.empty((sum(counts), width), "float32") for width in (1, 2))
    decision = queue.empty((2,), "float32")
    jobs: list[Job] = []
    first = 0
    for tensor, weight, blocks in zip(tensors, weights, counts, strict=True):
        parameters = _JOB(
            weight=weight,
            gradient=tensor.gradient.pointer,
            mean=tensor.mean.pointer,
            variance=tensor.variance.pointer,
            gradient_squares=gradient_squares.pointer + 4 * first,
            squares=squares.pointer + 8 * first,
            decision=decision.pointer,
            steps=counters.steps.pointer,
            loss_scale=counters.loss_scale.pointer if rule.scaled else 0,
            settings=settings.pointer + len(jobs) * sizeof(_SETTINGS),
            blocks=blocks,
        )
        jobs.append(Job(blocks, parameters))
        first += blocks
    launch_jobs(queue, _GRADIENT_SQUARES, _JOBS, jobs)
    deciding = _DECIDE_PARAMETERS(
        gradient_squares=gradient_squares.pointer,
        decision=decision.pointer,
        norm=norm.pointer,
        steps=counters.steps.pointer,
        loss_scale=counters.loss_scale.pointer,
        steps_since_overflow=counters.steps_since_overflow.pointer,
        max_norm=rule.max_norm,
        clip_eps=CLIP_EPS,
        count=first,
        passes=rule.passes,
        scaled=rule.scaled,
        growth_steps=GROWTH_STEPS,
    )
    queue.launch(_DECIDE, 1, deciding)
    launch_jobs(queue, _MOMENTS, _JOBS, jobs)
    launch_jobs(queue, _UPDATE, _JOBS, jobs)
