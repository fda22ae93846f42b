import copy
import math

import pytest

torch = pytest.importorskip("torch")

from bert_parity.encoders.pytorch import EncdecMultiheadAttn, SelfMultiheadAttn  # noqa: E402

WIDTH, HEADS = 32, 4
IMPLS = ("fast", "default")
KINDS = pytest.mark.parametrize("kind", [SelfMultiheadAttn, EncdecMultiheadAttn])


def twins(kind, *sizes, seed=0, device="cpu", dtype=torch.float32, **options):
    modules = [kind(*sizes, impl=impl, **options).to(device, dtype) for impl in IMPLS]
    for module in modules:
        torch.manual_seed(seed)
        module.reset_parameters()
    return modules


def tensors(length, batch, width=WIDTH, **where):
    return [torch.randn(length, batch, width, **where) for _ in range(3)]


def train(module, query, key, upstream, **options):
    query, key = query.detach().requires_grad_(), key.detach().requires_grad_()
    output, weights = module(query, key, key, **options)
    assert weights is None
    found = torch.autograd.grad(output, [query, key, *module.parameters()], upstream, allow_unused=True)
    return [output, *(gradient for gradient in found if gradient is not None)]


def test_parameters_have_apex_names_shapes_and_order():
    def layout(module):
        return [(name, tuple(tensor.shape)) for name, tensor in module.state_dict().items()]

    assert layout(SelfMultiheadAttn(8, 2, bias=True, include_norm_add=True)) == [
        ("in_proj_weight", (24, 8)),
        ("out_proj_weight", (8, 8)),
        ("in_proj_bias", (24,)),
        ("out_proj_bias", (8,)),
        ("lyr_nrm_gamma_weights", (8,)),
        ("lyr_nrm_beta_weights", (8,)),
    ]
    assert layout(EncdecMultiheadAttn(8, 2, include_norm_add=True, impl="default")) == [
        ("in_proj_weight_q", (8, 8)),
        ("in_proj_weight_kv", (16, 8)),
        ("out_proj_weight", (8, 8)),
        ("lyr_nrm.weight", (8,)),
        ("lyr_nrm.bias", (8,)),
    ]
    separate = SelfMultiheadAttn(8, 2, separate_qkv_params=True)
    assert list(separate.state_dict()) == ["q_weight", "k_weight", "v_weight", "out_proj_weight"]
    assert separate.q_bias is None and separate.out_proj_bias is None


@KINDS
def test_every_weight_starts_uniform_within_the_same_bound(kind):
    module, bound = kind(128, 4, bias=True), math.sqrt(3 / 128)
    for parameter in module.parameters():
        largest = parameter.abs().max().item()
        assert 0.999 * bound < largest <= bound * (1 + 1e-6) if parameter.ndim == 2 else largest == 0


@KINDS
@pytest.mark.parametrize("impl", IMPLS)
def test_rows_are_interleaved_by_head(kind, impl, close):
    module = kind(WIDTH, HEADS, impl=impl)
    *projections, out = module.parameters()
    by_head = torch.cat([weight.view(HEADS, -1, WIDTH // HEADS, WIDTH) for weight in projections], dim=1)
    stock = torch.nn.MultiheadAttention(WIDTH, HEADS, bias=False)
    stock.load_state_dict(
        {"in_proj_weight": by_head.transpose(0, 1).reshape(-1, WIDTH), "out_proj.weight": out}
    )
    query = torch.randn(5, 3, WIDTH)
    key = query if kind is SelfMultiheadAttn else torch.randn(7, 3, WIDTH)
    for name, rows in (("key_padding_mask", 3), ("attn_mask", 5)):
        hidden = torch.rand(rows, len(key)) < 0.4
        hidden[:, 0] = False
        for mask in (hidden, hidden.to(torch.uint8), hidden * -7.0):
            close(module(query, key, None, **{name: mask})[0], stock(query, key, key, **{name: hidden})[0])


@KINDS
@pytest.mark.parametrize("saver", IMPLS)
def test_a_state_dict_of_either_impl_loads_inside_a_model(kind, saver):
    source = torch.nn.Sequential(kind(WIDTH, HEADS, include_norm_add=True, impl=saver))
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter)
    state = source.state_dict()
    for impl in IMPLS:
        model = torch.nn.Sequential(kind(WIDTH, HEADS, include_norm_add=True, impl=impl))
        model.load_state_dict(state)
        assert all(map(torch.equal, model.parameters(), source.parameters()))
    assert list(state) == list(source.state_dict())


@KINDS
@pytest.mark.parametrize("norm_add", [False, True])
def test_both_impls_draw_alike_from_a_seed(kind, norm_add, device, close):
    modules = twins(kind, WIDTH, HEADS, 0.3, include_norm_add=norm_add, device=device)
    inputs, results, states = tensors(19, 3, device=device), [], []
    for module in modules:
        torch.manual_seed(5)
        results.append(train(module.eval(), *inputs))
        states.append(torch.rand(4, device=device))
    assert torch.equal(*states)
    for fast, default in zip(*results, strict=True):
        close(fast, default)
    assert not torch.equal(train(modules[0], *inputs)[0], results[0][0])
    assert torch.equal(*(train(modules[0].train(), *inputs, is_training=False)[0] for _ in range(2)))


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(additive, device, close):
    mask = torch.tensor([[1.0] * 4, [0, 0, 1, 0]], device=device)
    mask = mask.masked_fill(mask == 1, -math.inf) if additive else mask
    inputs = tensors(4, 2, device=device)
    modules = twins(SelfMultiheadAttn, WIDTH, HEADS, mask_additive=additive, device=device)
    fast, default = (train(module, *inputs, key_padding_mask=mask) for module in modules)
    assert not fast[0][:, 0].any()
    for pair in zip(fast, default, strict=True):
        close(*pair)


@KINDS
def test_strided_inputs_frozen_parameters_and_autocast(kind, device, close):
    query, key, upstream = (x.transpose(0, 1) for x in tensors(3, 6, device=device))
    results = []
    for module in twins(kind, WIDTH, HEADS, bias=True, include_norm_add=True, device=device):
        first, *others = module.parameters()
        first.requires_grad_(False)
        with torch.autocast(device, torch.bfloat16):
            output, _ = module(query, key, key)
        assert output.dtype == torch.bfloat16
        output.backward(upstream.bfloat16())
        assert first.grad is None
        results.append([output, *(parameter.grad for parameter in others)])
    for fast, default in zip(*results, strict=True):
        assert fast.dtype == default.dtype
        close(fast, default, "bfloat16")


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_empty_inputs_give_empty_outputs(shape):
    for module in twins(SelfMultiheadAttn, WIDTH, HEADS, 0.1, include_norm_add=True):
        output, _, *gradients = train(module, *tensors(*shape))
        assert output.shape == (*shape, WIDTH) and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("impl", IMPLS)
def test_compiles_as_one_graph(impl, device, close):
    module = EncdecMultiheadAttn(WIDTH, HEADS, 0.2, True, True, impl).to(device)
    query, _, upstream = tensors(5, 3, device=device)
    inputs = query, torch.randn(7, 3, WIDTH, device=device), upstream
    options = {"key_padding_mask": torch.rand(3, 7, device=device) < 0.3, "dropout_key": 11}
    compiled = torch.compile(copy.deepcopy(module), fullgraph=True, backend="aot_eager")
    for pair in zip(train(compiled, *inputs, **options), train(module, *inputs, **options), strict=True):
        close(*pair)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"impl": "quick"}, "impl"),
        ({"num_heads": 5}, "divisible"),
        ({"dropout": 1.5}, "dropout"),
        ({"mask_additive": True, "include_norm_add": True}, "excludes"),
        ({"embed_dim": 256, "num_heads": 1}, "at most 128"),
    ],
)
def test_bad_settings_fail_as_apex_asserts(arguments, complaint):
    with pytest.raises(AssertionError, match=complaint):
        SelfMultiheadAttn(**{"embed_dim": WIDTH, "num_heads": HEADS} | arguments)


def test_bad_calls_are_refused():
    x, padding, time = torch.randn(5, 3, WIDTH), torch.zeros(3, 5, dtype=torch.bool), torch.zeros(5, 5)
    module, additive = SelfMultiheadAttn(WIDTH, HEADS), SelfMultiheadAttn(WIDTH, HEADS, mask_additive=True)
    for call, complaint in (
        (lambda: module(x, x, x, padding, attn_mask=time), "not both"),
        (lambda: module(x, x, x, padding.T), r"expected \[3, 5\]"),
        (lambda: module(x[0], None, None), "query has shape"),
        (lambda: additive(x, x, x, attn_mask=time), "excludes attn_mask"),
        (lambda: additive(x, x, x, padding), "added to the scores"),
        (lambda: additive(x, x, x, padding.float().requires_grad_())[0].sum().backward(), "detach"),
        (lambda: EncdecMultiheadAttn(WIDTH, HEADS)(x, x[:, :2], None), "key has shape"),
    ):
        with pytest.raises((ValueError, TypeError), match=complaint):
            call()


@pytest.mark.gpu
def test_encdec_with_norm_add_meets_upstreams_tolerance(cuda):
    modules = twins(EncdecMultiheadAttn, 1024, 16, include_norm_add=True, device=cuda, dtype=torch.float16)
    query, key, _ = tensors(80, 10, 1024, device=cuda, dtype=torch.float16)
    torch.testing.assert_close(*(module(query, key, key)[0] for module in modules), atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@KINDS
@pytest.mark.parametrize("norm_add", [False, True])
def test_a_hundred_seeds_give_both_impls_the_same_weights_and_dropout(kind, norm_add, cuda):
    where = {"device": cuda, "dtype": torch.float16}
    modules = twins(kind, 1024, 16, 0.1, include_norm_add=norm_add, **where)
    for seed in range(1, 101):
        outputs = []
        for module in modules:
            torch.manual_seed(seed)
            module.reset_parameters()
            query, key, _ = tensors(64, 5, 1024, **where)
            with torch.no_grad():
                outputs.append([module(query, key, key, is_training=mode)[0] for mode in (True, False)])
        assert all(map(torch.equal, *(module.parameters() for module in modules)))
        torch.testing.assert_close(*outputs, atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
@KINDS
def test_replayed_graphs_give_the_bits_of_plain_launches(kind, cuda, same, monkeypatch):
    from bert_parity.kernels.backends import use_replay
    from bert_parity.kernels.cuda.launch.graph import Graph

    where, launches, launch = {"device": cuda, "dtype": torch.float16}, [], Graph.launch
    monkeypatch.setattr(Graph, "launch", lambda *arguments: launches.append(launch(*arguments)))
    module = kind(256, 4, 0.1, True, True).to(**where)

    def run(seed):
        torch.manual_seed(seed)
        mask = torch.rand(3, 70, device=cuda) < 0.3
        return [x.detach().cpu() for x in train(module, *tensors(70, 3, 256, **where), key_padding_mask=mask)]

    results = [run(seed) for seed in range(10)]
    assert len(launches) >= 8
    launches.clear()
    with use_replay(False):
        for seed, found in enumerate(results):
            same(found, run(seed))
    assert not launches


@pytest.mark.gpu
def test_inside_a_callers_graph_each_replay_draws_new_dropout(cuda):
    module, x = SelfMultiheadAttn(256, 4, 0.5).cuda().half(), torch.randn(9, 2, 256, device=cuda).half()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        module(x, x, x)
        with torch.cuda.graph(graph):
            output, _ = module(x, x, x)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert output.isfinite().all() and not torch.equal(first, output)
