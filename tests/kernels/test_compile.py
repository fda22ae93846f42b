"""Every kernel compiles, without a GPU. The programs are those that the ops really ask for."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from bert_parity.kernels import context, ops
from bert_parity.kernels.core.buffer import Buffer, split_heads
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.epilogue import ACTIVATIONS
from bert_parity.kernels.core.indices import Labels, TokenIds
from bert_parity.kernels.core.positions import RelativeBias
from bert_parity.kernels.core.weights import GradientRule, LambCounters, LambTensor
from bert_parity.kernels.cuda.gemm import cublas
from bert_parity.kernels.cuda.launch import compiler, runtime, tensor_map
from bert_parity.kernels.cuda.launch.jobs import jobs_struct
from bert_parity.kernels.cuda.launch.structs import INT, POINTER, struct
from bert_parity.kernels.ops.weights import Forms

pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and NVRTC")

SHARED_LIMITS = {"sm_80": 163 * 1024, "sm_90a": 227 * 1024}

compiled = functools.cache(compiler.compile_program)


def nothing(shape, dtype):
    return Buffer(2**30, tuple(shape), dtype, device=0)


@pytest.fixture
def kernels_of(monkeypatch):
    """The kernels that `workload(ctx)` would launch on a card."""

    def collect(architecture, workload):
        launched = set()
        hopper = architecture == "sm_90a"

        def launch(queue, kernel, blocks, parameters):
            assert type(parameters) in kernel.program.structs, "so its layout would go unchecked"
            launched.add(kernel)

        monkeypatch.setattr(context, "backend_name", lambda _: "cuda-hopper" if hopper else "cuda-portable")
        monkeypatch.setattr(runtime, "card", lambda _: runtime.Card(90 if hopper else 80, 132))
        monkeypatch.setattr(runtime.Queue, "launch", launch)
        monkeypatch.setattr(runtime.Queue, "launch_all", lambda *_: None)
        monkeypatch.setattr(cublas, "is_installed", lambda: True)
        monkeypatch.setattr(runtime.Queue, "prepare", lambda _, *kernels: launched.update(kernels))
        monkeypatch.setattr(tensor_map, "_encode", lambda *_: bytes(tensor_map.MAP_BYTES))
        workload(context.Context(nothing, 0))
        return launched

    return collect


@pytest.fixture
def machine_code(tmp_path, monkeypatch):
    """A program's listing for Hopper, by the tools of the environment or else of a CUDA toolkit."""
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('platlib')}/nvidia/cu13/bin", prepend=os.pathsep)
    if not shutil.which("cuobjdump"):
        pytest.skip("needs cuobjdump")

    def listing(source, *options):
        (tmp_path / "k.cubin").write_bytes(compiled(source, "sm_90a")[0])
        return subprocess.check_output(["cuobjdump", "-sass", *options, tmp_path / "k.cubin"], text=True)

    return listing


def attend(ctx, dtype, size, rows=300, count=3, mask=None, rate=0.1):
    heads, sequences = (
        split_heads(nothing((rows, 48 * size), dtype), 16, 3),
        ops.uniform_sequences(ctx, count, rows // count),
    )
    options = {"mask": mask, "dropout": Dropout(rate, 1)}
    out, statistics = ops.attention(ctx, *heads, sequences, **options)
    ops.attention_gradient(ctx, out, out, statistics, *heads, sequences, into=heads, **options)


def train(ctx, dtype="float16", width=1024, rows=300, count=3):
    """What a layer's training step launches."""
    x, weight, bias = nothing((rows, width), dtype), nothing((width, width), dtype), nothing((width,), dtype)
    ops.linear(ctx, x, weight, bias, dropout=Dropout(0.1, 1), residual=x)
    ops.linear(ctx, x, weight, bias, activation="gelu_erf")
    ops.linear_input_gradient(ctx, x, weight, residual=x)
    ops.linear_input_gradient(ctx, x, weight, activation="gelu_erf", preactivation=x)
    ops.linear_weight_gradient(ctx, x, x)
    ops.layer_norm_gradient(ctx, x, x, ops.layer_norm(ctx, x, bias, bias, 1e-12).statistics, bias)
    attend(ctx, dtype, width // 16, rows, count)


def families(ctx, dtype="bfloat16", size=64):
    """What ModernBERT's and MPNet's training steps add to BERT's."""
    x, qkv, gain = (nothing(shape, dtype) for shape in ((300, 12 * size), (300, 36 * size), (12 * size,)))
    sequences, heads = ops.uniform_sequences(ctx, 3, 100), split_heads(qkv, 12, 3)
    rotation = ops.plan_rotation(ctx, sequences, (1.0,) * (size // 2), dtype)
    ops.rotary_linear(ctx, x, nothing((36 * size, 12 * size), dtype), None, rotation, 24 * size)
    gated, halves = ops.gated_linear(
        ctx, x, nothing((256, 12 * size), dtype), None, "gelu_erf", keep_preactivation=True
    )
    ops.gated_input_gradient(ctx, x, nothing((12 * size, gated.shape[1]), dtype), "gelu_erf", halves)
    ops.layer_norm_gradient(ctx, x, x, ops.layer_norm(ctx, x, gain, None, 1e-5).statistics, gain, d_skip=x)
    biased = {"bias": RelativeBias(nothing((4, 12), "float32"), (0, 9)), "dropout": Dropout(0.1, 1)}
    for options, turned in (({}, rotation), ({"window": 64}, rotation), (biased, None)):
        out, statistics = ops.attention(ctx, *heads, sequences, **options)
        inputs = out, out, statistics, *heads, sequences
        ops.attention_gradient(ctx, *inputs, into=heads, rotation=turned, **options)


def replacements(ctx):
    """The kernels of the Ascend op and of the decoder."""
    scores, rows = nothing((2, 3, 5, 5), "float16"), nothing((2, 128), "float16")
    ops.batched_product(ctx, scores, scores, scores)
    ops.copy_into(ctx, rows, rows)
    ops.hiding_mask(ctx, rows)
    ops.attention_factors(ctx, 3, 5, 5, Dropout(0.5, 1))
    wide, bits = nothing(scores.shape, "float32"), nothing((19,), "uint8")
    ops.softmax_dropout(ctx, wide, scores, ops.copy_keep_bits(ctx, scores.shape, bits), 2.0, ("float16",) * 2)
    ops.softmax_dropout_gradient(ctx, wide, scores, bits, 2.0, "float16")
    ops.set_position(ctx, nothing((1,), "int32"), 0)
    ops.draw_keep_bits(ctx, scores.shape, 0.5, 1)
    ops.attend_to_memory(ctx, rows, 2, nothing((1, 2, 2, 9, 128), "float16"), 0, nothing((2,), "int32"), 9)


def pretraining(ctx):
    """The loss, the copies of the weights and the optimiser."""
    master, number, logits = (
        nothing((64, 64), "float32"),
        nothing((), "float32"),
        nothing((8, 64), "bfloat16"),
    )
    labels = Labels(nothing((8,), "int32"), 8, 60)
    ops.cross_entropy_gradient(
        ctx, number, logits, labels, ops.cross_entropy(ctx, logits, labels).row_figures
    )
    (copy,) = ops.allocate_copies(ctx, [master], Forms("bfloat16", ctx.queue.hopper), kept=False).parts
    ops.refresh_copies(ctx, [copy], kept=False)
    tensor = LambTensor(copy, master, master, master)
    ops.lamb_step(
        ctx, [tensor], nothing((1, 5), "float32"), LambCounters(number, number, number), GradientRule(1)
    )


def in_float8(ctx):
    if not ctx.queue.hopper:
        return
    x, bias = nothing((14336, 1024), "bfloat16"), nothing((1024,), "bfloat16")
    rows, weight = (
        ops.empty_float8(ctx, x.shape),
        ops.allocate_copies(ctx, [nothing((1024, 1024), "float32")], Forms(None, True), kept=False).float8,
    )
    ops.round_rows(ctx, x, rows)
    ops.layer_norm_gradient(
        ctx, x, x, ops.layer_norm(ctx, x, bias, bias, 0, float8=rows).statistics, bias, float8=rows
    )
    ops.float8_product(ctx, rows, weight, bias)
    ops.float8_product(ctx, rows, weight, bias, dropout=Dropout(0.1, 1), residual=x)
    ops.float8_product(ctx, rows, weight, bias, activation="gelu_erf")
    ops.float8_product(ctx, rows, weight, activation="gelu_erf", derivative_at=x)


def everything(ctx):
    in_float8(ctx)
    pretraining(ctx)
    replacements(ctx)
    families(ctx)
    train(ctx)
    train(ctx, "float32", width=2048)
    train(ctx, "bfloat16", width=426)
    attend(ctx, "bfloat16", 32, rate=0.0)
    attend(ctx, "bfloat16", 128)
    attend(ctx, "float16", 64, mask=nothing((3, 1, 1, 100), "float32"))
    x = ops.convert(ctx, nothing((8, 64), "float32"), "bfloat16")
    ops.linear(ctx, x, x, activation="swish", residual=nothing((8, 8), "bfloat16"))
    ops.gather_rows(ctx, x, ops.index_mask(ctx, nothing((2, 4), "bool")).to_packed)
    ids = TokenIds(nothing((2, 4), "int64"), None, None, (8, 8, 8))
    lookups = ops.index_tokens(ctx, ids, None)[1]
    ops.sum_by_id(ctx, ops.embed(ctx, lookups, x, x, x), nothing((8,), "int32"), 8, "float32")
    for activation in ACTIVATIONS:
        ops.elementwise(ctx, x, activation=activation)
        ops.elementwise(ctx, x, activation=activation, derivative_at=x)


@pytest.mark.parametrize("architecture", SHARED_LIMITS)
def test_every_kernel_compiles_and_the_main_ones_do_not_spill(kernels_of, architecture):
    kernels = kernels_of(architecture, everything)
    main = {
        k.program
        for workload in (train, families, pretraining, in_float8)
        for k in kernels_of(architecture, workload)
    }
    for source in {kernel.program for kernel in kernels}:
        cubin, report = compiled(source, architecture)
        for kernel in kernels:
            assert kernel.program != source or f"'{kernel.entry}'" in report
        assert cubin.startswith(b"\x7fELF")
        assert not re.search("Performance Loss|warning", report), report
        assert source not in main or not re.search(r"[1-9]\d* bytes spill", report), report
    assert max(kernel.shared for kernel in kernels) <= SHARED_LIMITS[architecture]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"out": POINTER, "partials": POINTER}, "Job's out differs"),
        ({"partials": POINTER, "out": POINTER, "size": INT}, "Job's size differs"),
        ({"partials": POINTER, "out": POINTER}, "Job's total size differs"),
        ({"parts": POINTER}, 'has no member "parts"'),
    ],
)
def test_a_struct_that_differs_in_python_does_not_compile(fields, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        compiler.compile_program(compiler.program("reduce", jobs_struct(struct("Job", **fields))), "sm_80")


def test_the_workload_reaches_every_file(kernels_of):
    reached = {k.program.file for architecture in SHARED_LIMITS for k in kernels_of(architecture, everything)}
    assert reached == {path.stem for path in compiler.SOURCES.rglob("*.cu")}


@pytest.mark.parametrize("architecture", SHARED_LIMITS)
def test_a_new_batch_shape_compiles_nothing(kernels_of, architecture):
    def programs(rows, count):
        return {k.program for k in kernels_of(architecture, lambda ctx: train(ctx, rows=rows, count=count))}

    first = programs(128, 1)
    for rows, count in ((1, 1), (1024, 8), (14336, 56), (28672, 56), (28672, 7), (286720, 560)):
        assert programs(rows, count) == first


def test_hopper_kernels_use_its_tensor_cores(kernels_of, machine_code):
    sources = {
        k.program for k in kernels_of("sm_90a", train) if re.match("attention|product|weight", k.entry)
    }
    assert len(sources) >= 8
    for source in sources:
        listing = machine_code(source)
        assert "HGMMA" in listing and "UTMALDG" in listing and " HMMA" not in listing


def test_the_kernels_that_start_early_are_those_that_wait(kernels_of):
    kernels = kernels_of("sm_90a", everything)
    for kernel in kernels:
        text = kernel.program.path.read_text()
        assert kernel.starts_early == ("await_earlier_kernels();" in text), kernel
    assert {kernel.starts_early for kernel in kernels} == {False, True}


def test_no_access_to_global_memory_is_moved_before_that_wait(kernels_of, machine_code):
    early = [kernel for kernel in kernels_of("sm_90a", everything) if kernel.starts_early]
    assert len(early) >= 8
    for kernel in early:
        before, _ = machine_code(kernel.program, "-fun", kernel.entry).split("ACQBULK")
        assert not re.search(r"\b(LDG|STG|LD|ST|UTMALDG|EXIT)\b", before), kernel
