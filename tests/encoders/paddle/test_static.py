import numpy as np
import paddle
import pytest

from bert_parity.encoders.paddle import BertEncoder, functional
from bert_parity.encoders.paddle.memory import set_parameter, to_numpy, to_tensor
from bert_parity.encoders.paddle.program import EncoderProgram
from bert_parity.encoders.recording import recording
from bert_parity.kernels.core.buffer import NUMPY_DTYPES

pytestmark = pytest.mark.paddle

FUSED = {"unpad": True, "unpad_fmha": True}


def program_of(encoder, dtype="float32", **options):
    program = EncoderProgram(encoder.config, dtype, **options)
    for name, parameter in encoder.named_parameters():
        program.set_parameter(name, to_numpy(parameter))
        assert np.array_equal(program.get_parameter(name), to_numpy(parameter))
    return program


def flat(outcome):
    return [outcome.output, outcome.input_gradient, *outcome.gradients.values()]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("training", [False, True])
def test_a_program_gives_the_dynamic_bits_for_each_batch_shape(
    build, arrays, step, same, device, dtype, training
):
    encoder = build(0.25 * training, dtype)
    program = program_of(encoder, dtype, training=training, dropout_key=3)
    for count, length in ((4, 7), (2, 5), (1, 7)):
        hidden, mask, gradient = (array[:count, :length] for array in arrays)
        given = hidden.astype(NUMPY_DTYPES[dtype]), mask, gradient.astype(NUMPY_DTYPES[dtype])
        same(flat(program.run(*given)), step(encoder, *given, dropout_key=3))


def test_the_startup_program_initialises_the_parameters(make_config, device):
    program = EncoderProgram(make_config(), "float16")
    assert abs(program.get_parameter("layers.0.output.dense.weight").astype("float32").std() - 0.15) < 0.01
    assert (program.get_parameter("layers.1.output.layer_norm.weight") == 1).all()


def test_paddle_2_is_left_nothing_to_compute(make_config):
    if paddle.framework.use_pir_api():
        pytest.skip("concerns the programs of Paddle 2")
    ops = EncoderProgram(make_config(0.1), "float16", training=True).program.global_block().ops
    assert [op.type for op in ops if op.attr("op_device") != "cpu"] == ["py_func", "py_func"]


def test_each_tensor_is_recorded_once(build, arrays, step):
    encoder, dynamic, static = build(), [], []
    with recording(lambda *event: dynamic.append(event)):
        step(encoder, *arrays)
    program = program_of(encoder)
    with recording(lambda *event: static.append(event)):
        program.run(*arrays)
    assert [event[:3] for event in static] == [event[:3] for event in dynamic] != []
    assert all(np.array_equal(ours[3], theirs[3]) for ours, theirs in zip(static, dynamic, strict=True))


@pytest.fixture
def programs(enable_static):
    enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
        yield main, startup, paddle.static.Executor()


def inputs():
    return paddle.static.data("hidden", [-1, -1, 64], "float32"), paddle.static.data(
        "mask", [-1, -1], "int32"
    )


def test_a_clone_for_test_has_no_dropout(make_config, arrays, device, programs):
    main, startup, executor = programs
    output = BertEncoder(make_config(0.25))(*inputs())[-1]
    if paddle.framework.use_pir_api():  # Paddle 3 has replaced `for_test` with these two calls
        mapping = paddle.pir.IrMapping()
        test = main.clone(mapping)
        test.set_is_test_attr()
        test_output = mapping.look_up(output)
    else:
        test, test_output = main.clone(for_test=True), output
    executor.run(startup)
    feed = {"hidden": arrays[0], "mask": arrays[1]}
    assert not np.array_equal(*(executor.run(main, feed, [output])[0] for _ in range(2)))
    first, second = (executor.run(test, feed, [test_output])[0] for _ in range(2))
    assert np.array_equal(first, second) and first.any()


def test_set_parameter_loads_a_program_of_ones_own(build, arrays, step, same, enable_static):
    dynamic = build()
    expected, weights = step(dynamic, *arrays), [to_numpy(parameter) for parameter in dynamic.parameters()]
    enable_static()
    main, startup, executor = paddle.static.Program(), paddle.static.Program(), paddle.static.Executor()
    with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
        encoder = BertEncoder(dynamic.config)
        outputs = encoder(*inputs())
        with pytest.raises(ValueError, match="startup program"):
            set_parameter(encoder.parameters()[0], weights[0])
        executor.run(startup)
        for parameter, weight in zip(encoder.parameters(), weights, strict=True):
            set_parameter(parameter, weight)
        same(executor.run(main, {"hidden": arrays[0], "mask": arrays[1]}, outputs), expected[:1])


def test_backward_drops_what_forward_dropped(build, arrays):
    program = program_of(build(0.5), training=True)
    for _ in range(2):
        outcome = program.run(*arrays)
        # This gradient depends on the output that backward computed for itself.
        names = (f"layers.1.output.layer_norm.{name}" for name in ("weight", "bias"))
        gain, bias = map(program.get_parameter, names)
        expected = (arrays[2] * (outcome.output - bias) / gain).sum((0, 1))
        np.testing.assert_allclose(
            outcome.gradients["layers.1.output.layer_norm.weight"], expected, atol=1e-4
        )


@pytest.mark.parametrize("flags", [{}, {"unpad": False}])
def test_an_optimiser_trains_a_program_with_layers_around_the_encoder(make_config, arrays, programs, flags):
    main, startup, executor = programs
    (hidden, mask), target = inputs(), paddle.static.data("target", [-1, -1, 64], "float32")
    encoder = BertEncoder(make_config(**flags))
    outputs = encoder(paddle.nn.Linear(64, 64)(hidden), (mask.astype("float32") - 1) * 1e4, True)
    loss = (outputs[-1] - target).square().mean()
    paddle.optimizer.Adam(0.01).minimize(loss)
    executor.run(startup)
    feed = dict(zip(("hidden", "mask", "target"), arrays, strict=True))

    def read():
        names = [parameter.name for parameter in main.global_block().all_parameters()]
        return [np.array(paddle.static.global_scope().find_var(name).get_tensor()) for name in names]

    before = read()
    losses = [executor.run(main, feed, [loss])[0] for _ in range(8)]
    assert losses[-1] < 0.7 * losses[0] and not any(map(np.array_equal, before, read()))


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_gives_the_dynamic_bits(build, arrays, step, same, full_graph):
    encoder = build(0.25)
    expected, evaluated = step(encoder, *arrays, dropout_key=3), step(build(), *arrays)
    converted = paddle.jit.to_static(encoder, full_graph=full_graph)
    same(step(converted, *arrays, dropout_key=3), expected)
    assert not np.array_equal(step(converted, *arrays)[0], step(converted, *arrays)[0])
    converted.eval()
    same([to_numpy(converted(*map(to_tensor, arrays[:2]))[-1])], evaluated[:1])


@pytest.mark.parametrize("flags", [{}, FUSED])
def test_the_gradients_of_all_layers_add_up(build, arrays, step, close, flags):
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.encoder = build(**flags)

        def forward(self, hidden, mask):
            outputs = self.encoder(hidden, mask, True)
            return [outputs[-1] * outputs[0].square().mean()]

    converted = paddle.jit.to_static(Model(), full_graph=True)
    for actual, expected in zip(step(converted, *arrays), step(Model(), *arrays), strict=True):
        close(actual, expected)


def test_the_functional_ops_convert(arrays, step, close):
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = paddle.nn.Linear(64, 192), paddle.nn.LayerNorm(64)

        def forward(self, hidden, mask):
            x, packing = functional.unpad(hidden, mask)
            qkv = functional.linear(x, self.dense.weight, self.dense.bias, transposed=True).reshape(
                [-1, 3, 2, 32]
            )
            y = functional.attention_qkv(qkv, packing.offsets, dropout=0.25, dropout_key=1).reshape([-1, 64])
            y = functional.dropout_add_layer_norm(
                y, x, self.norm.weight, self.norm.bias, offsets=packing.offsets
            )
            return [functional.pad(y, packing)]

    model = Model()
    expected = step(model, *arrays)
    for actual, wanted in zip(
        step(paddle.jit.to_static(model, full_graph=True), *arrays), expected, strict=True
    ):
        close(actual, wanted)


def test_a_bad_mask_fails_the_run_and_not_the_process(build, arrays, capfd):
    program, (hidden, mask, _) = program_of(build()), arrays
    with pytest.raises((ValueError, RuntimeError, SystemError)) as raised:
        program.run(hidden, mask * 2)
    assert "other than 0 and 1" in str(raised.value) + capfd.readouterr().err  # Paddle 3 prints the cause
    assert program.run(hidden, mask).output.any()
