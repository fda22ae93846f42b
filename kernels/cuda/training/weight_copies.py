"""Launches weight_copies.cu."""

from __future__ import annotations

from ctypes import Structure

from bert_parity.kernels.core.weights import RECORD_WORDS, TILE, WeightCopy, tile_count
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES, address
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.jobs import Job, jobs_struct, launch_jobs
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import FLOAT, I64, INT, POINTER, U64, fields_of, struct

THREADS = 256
WEIGHT_COPY = struct(
    "WeightCopy",
    **fields_of(POINTER, "master", "rounded", "float8", "transposed", "records"),
    size=I64,
    **fields_of(INT, "columns", "tiles", "master_dtype", "rounded_dtype"),
)
_RECORD = struct(
    "TileRecord", checksum=U64, **fields_of(FLOAT, "largest", "row_squares", "column_squares", "scale")
)
_JOB = struct(
    "Job",
    weight=WEIGHT_COPY,
    **fields_of(POINTER, "sharing", "facts", "transposed_facts", "bias"),
    **fields_of(INT, "sharing_count", "bias_size", "bias_dtype", "blocks", "kept"),
)
_JOBS = jobs_struct(_JOB)
_ROUND, _SCALE = (
    Kernel(program("weight_copies", _JOBS, _RECORD), entry, THREADS, starts_early=True)
    for entry in ("round_weights", "scale_weights")
)
# Each reads all of its weight's records, which is nearly all the work where the copies are kept.
_MOST_SCALING_BLOCKS, _MOST_CONFIRMING_BLOCKS = 256, 64


def pack_weight(copy: WeightCopy) -> Structure:
    master, square = copy.master, copy.has_float8
    return WEIGHT_COPY(
        master=master.pointer,
        rounded=address(copy.rounded),
        float8=copy.float8.values.pointer if copy.float8 else 0,
        transposed=copy.transposed.values.pointer if copy.transposed else 0,
        records=address(copy.records) + 4 * RECORD_WORDS * copy.first_record,
        size=master.size,
        columns=master.shape[1] if square else TILE,
        tiles=tile_count(master, square),
        master_dtype=DTYPE_CODES[master.dtype],
        rounded_dtype=DTYPE_CODES[(copy.rounded or master).dtype],
    )


def _job(copy: WeightCopy, kept: bool) -> Structure:
    job = _JOB(weight=pack_weight(copy), kept=kept)
    if copy.has_float8 and copy.records:
        job.sharing, job.sharing_count = copy.records.pointer, copy.records.shape[0]
        job.facts = copy.float8.facts.pointer if copy.float8 else 0
        job.transposed_facts = copy.transposed.facts.pointer if copy.transposed else 0
        job.blocks = min(job.weight.tiles, _MOST_CONFIRMING_BLOCKS if kept else _MOST_SCALING_BLOCKS)
    if bias := copy.bias:
        job.bias, job.bias_size, job.bias_dtype = bias.pointer, bias.size, DTYPE_CODES[bias.dtype]
    return job


def refresh(queue: Queue, kept: bool, *, copies: tuple[WeightCopy, ...]) -> None:
    jobs = [_job(copy, kept) for copy in copies]
    launch_jobs(queue, _ROUND, _JOBS, [Job(job.weight.tiles, job) for job in jobs])
    launch_jobs(queue, _SCALE, _JOBS, [Job(job.blocks + 1, job) for job in jobs if job.blocks])
