"""torch.compile, on small functions. test_compiled_models.py has the models."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import assert_settled, compare, counting, programs_built, run_python, to_host
from torch.utils.checkpoint import checkpoint

from torch_tpu._compile.schedule import Schedule

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
whole = functools.partial(torch.compile, backend="tpu", fullgraph=True)


def compare_compiled(function, *inputs, compiler=whole, **tolerance):
    """Outputs, gradients and the inputs afterwards, against eager mode on the CPU."""

    def program(device, *inputs):
        leaves = [x.detach().requires_grad_() if x.requires_grad else x for x in inputs]
        y = (function if device == "cpu" else compiler(function))(*leaves)
        wanted = [x for x in leaves if x.requires_grad]
        return y, leaves, torch.autograd.grad(y.sin().sum(), wanted) if wanted else ()

    return compare(program, *inputs, **tolerance)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def block(x, w):
    return F.gelu(x @ w).softmax(-1) * x.sum()


def on_device(*shapes):
    tensors = [torch.randn(shape).to("tpu") for shape in shapes]
    torch.tpu.synchronize()
    return tensors


def test_a_warm_call_is_one_execution_and_dispatches_no_op():
    compiled, inputs = whole(block), on_device((4, 8), (8, 8))
    compiled(*inputs).cpu()
    with counting() as grown, torch.profiler.profile() as profile:
        y = compiled(*inputs)
        torch.tpu.synchronize()
    assert (grown["executions"], grown["programs"]) == (1, 0)
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]
    torch.testing.assert_close(y.cpu(), block(*to_host(inputs)))


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune"])
def test_the_default_backend_comes_here(mode, monkeypatch):
    calls, run = [], Schedule.run
    monkeypatch.setattr(Schedule, "run", lambda *arguments: calls.append(1) or run(*arguments))
    compare_compiled(block, leaf(4, 8), leaf(8, 8), compiler=torch.compile(mode=mode))
    assert len(calls) == 2


def test_cpu_tensors_still_go_to_inductor(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda graph, *_, **__: graphs.append(graph) or graph,
    )
    torch.compile(block)(torch.ones(2, 2), torch.ones(2, 2))
    torch.compile(block)(*on_device((2, 2), (2, 2)))
    assert len(graphs) == 1


@pytest.mark.usefixtures("both_ways_of_compiled_graphs")
def test_inputs_are_updated_through_their_views():
    def update(a, b, rows):
        a[1:].mul_(2)
        b.t().index_add_(1, rows, a[:2].t())
        return a + b

    compare_compiled(update, torch.randn(3, 4), torch.randn(3, 4), torch.tensor([2, 0]))


@pytest.mark.usefixtures("both_ways_of_compiled_graphs")
def test_inputs_and_outputs_may_alias():
    def update(a, b):
        a.add_(1)
        return b[1:], b * 2

    def program(device, x):
        view, doubled = (update if device == "cpu" else whole(update))(x[:3], x[1:])
        view.zero_()
        return x, doubled

    compare(program, torch.randn(5, 2))


def peak_growth(step):
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    step()
    return torch.tpu.max_memory_allocated() - before


@pytest.mark.usefixtures("both_ways_of_compiled_graphs")
def test_an_updated_input_is_donated():
    (cache,) = on_device((1024, 256))
    write = whole(lambda cache, row, x: cache.index_copy_(0, row, x)[:2].sum())
    row, x = torch.tensor([5]).to("tpu"), torch.ones(1, 256).to("tpu")
    assert peak_growth(lambda: write(cache, row, x)) < cache.nbytes / 100
    assert cache[5].sum().item() == 256

    earlier = cache.clone()
    write(cache, row, x * 2)
    assert (earlier[5].sum().item(), cache[5].sum().item()) == (256, 512)


def test_batch_norm_statistics_are_updated_inside_the_program():
    def program(device, norm, x):
        forward = norm if device == "cpu" else whole(norm)
        for _ in range(2):
            with counting() as grown:
                y = forward(x)
                torch.tpu.synchronize()
        assert grown["executions"] == (device == "tpu")
        return y, list(norm.buffers())

    compare(program, torch.nn.BatchNorm1d(6), torch.randn(8, 6))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.usefixtures("both_ways_of_compiled_graphs")
def test_a_compiled_optimiser_step_copies_nothing(foreach):
    def program(device, layer, x):
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, foreach=foreach)
        step = optimizer.step if device == "cpu" else torch.compile(optimizer.step, backend="tpu")
        for _ in range(3):
            optimizer.zero_grad()
            layer(x).square().mean().backward()
            with counting() as grown:
                growth = peak_growth(step)
        assert grown["programs"] == 0 and growth < layer.weight.nbytes / 2
        return layer.weight, layer.bias

    compare(program, torch.nn.Linear(256, 256), torch.randn(300, 256), atol=1e-3)


@pytest.mark.parametrize("how", ["dynamic", "marked", "automatic"])
@pytest.mark.usefixtures("both_ways_of_compiled_graphs")
def test_sizes_that_change_share_a_bucket(how):
    def function(x, w):
        return (x @ w).softmax(0).sum(0) / x.size(0)

    compiled = whole(function, dynamic=True if how == "dynamic" else None)

    def program(device, x, w):
        if how == "marked":
            torch._dynamo.mark_dynamic(x, 0)
        y = (function if device == "cpu" else compiled)(x, w := w.detach().requires_grad_())
        return y, torch.autograd.grad(y, w, y.detach())

    counts = []
    for size in range(17, 27):
        compare(program, torch.randn(size, 8), torch.randn(8, 4))
        counts.append(programs_built())
    assert_settled(counts, after_step=4)


def test_a_view_at_a_new_offset_does_not_recompile():
    compiled, counts = whole(lambda x, t: x * t + 1, dynamic=False), []
    x, times = torch.ones(3).to("tpu"), torch.arange(10.0).to("tpu")
    for step, t in enumerate(times):
        assert compiled(x, t).tolist() == [step + 1] * 3
        counts.append(programs_built())
    assert_settled(counts, after_step=2)


def test_synchronize_leaves_no_work_for_a_later_read():
    compiled, inputs = whole(block), on_device((4, 8), (8, 8))
    y = compiled(*inputs)
    with counting() as grown:
        result = y.cpu()
    assert grown["executions"] == 0
    torch.testing.assert_close(result, block(*to_host(inputs)))


def test_asking_about_the_device_does_not_break_the_graph():
    def function(x):
        return x + torch.tpu.device_count() + len(torch.tpu.platform()) + torch.tpu.is_available()

    (x,) = on_device((2,))
    assert whole(function)(x).tolist() == function(x).tolist()


def test_graph_breaks():
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y[y < 0].sum() * y

    for x in (torch.rand(5), -torch.rand(5)):
        compare_compiled(function, x.requires_grad_(), compiler=torch.compile(backend="tpu"))


def test_sizes_that_depend_on_the_data():
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        compare_compiled(lambda x: x[x > 0].exp() * (x < 0).sum().item(), leaf(9))


@pytest.mark.usefixtures("both_ways_of_compiled_graphs")
def test_dropout_draws_what_eager_mode_would_without_recompiling():
    def function(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    def draws(function):
        torch.manual_seed(0)
        results, counts = [], []
        for _ in range(3):
            y = function(x)
            results.append(to_host([y, *torch.autograd.grad(y, x, x)]))
            counts.append(programs_built())
        assert_settled(counts, after_step=1)
        return results

    x = torch.ones(1000).to("tpu").requires_grad_()
    compiled = draws(whole(function))
    torch.testing.assert_close(compiled, draws(function))
    assert not torch.equal(compiled[0][1], compiled[1][1])


def test_autocast():
    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return x @ w

    y, *_ = compare_compiled(function, leaf(4, 8), leaf(8, 8), rtol=2e-2, atol=2e-2)
    assert y.dtype == torch.bfloat16


def test_cpu_scalars_are_run_time_inputs():
    compiled, counts = whole(lambda x, s: (x * (s + 1) + torch.tensor(2.0), s * 2)), []
    x = torch.ones(2).to("tpu")
    for step in range(4):
        y, doubled = compiled(x, torch.tensor(float(step)))
        assert y.tolist() == [step + 3] * 2 and doubled.is_cpu and doubled == 2 * step
        counts.append(programs_built())
    assert_settled(counts, after_step=1)


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    cube.calls += 1
    return x**3


cube.register_fake(lambda x: torch.empty_like(x))
cube.register_autograd(
    lambda context, grad: 3 * context.x**2 * grad,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


@torch.library.custom_op("tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


def test_custom_ops_run_on_every_call():
    cube.calls = 0
    for _ in range(2):
        compare_compiled(lambda x: cube(x.cos()) + 1, leaf(5))
    assert cube.calls == 4


def test_a_custom_op_can_write():
    def function(x):
        y = x + 1
        double(y[1:])
        double(x)
        return y * x

    compare_compiled(function, torch.randn(4))


@pytest.mark.parametrize("compiler", [whole, lambda function: function], ids=["compiled", "eager"])
def test_checkpointing_lowers_peak_memory(compiler, unverified):
    def layer(x, up, down):
        return x + F.gelu(x @ up) @ down

    def measure(call):
        def loss(x, weights):
            for up, down in weights:
                x = call(x, up, down)
            return x.square().mean()

        def step():
            grads[:] = torch.autograd.grad(compiler(loss)(x, weights), weights[0])

        grads = []
        return peak_growth(step), to_host(grads)

    (x,) = on_device((2048, 32))
    weights = [
        [(w / 30).requires_grad_() for w in on_device((32, 512), (512, 32))] for _ in range(8)
    ]
    plain, expected = measure(layer)
    saved, actual = measure(functools.partial(checkpoint, layer, use_reentrant=False))
    torch.testing.assert_close(actual, expected)
    assert saved < plain / 2


def test_checkpointed_dropout_has_the_gradient_of_its_mask():
    x = torch.ones(100).to("tpu").requires_grad_()
    y = whole(lambda x: checkpoint(F.dropout, x, use_reentrant=False))(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == y.tolist()


@pytest.mark.usefixtures("both_ways_of_compiled_graphs")
def test_a_bad_index_raises_when_it_is_read():
    compiled, table = whole(lambda table, index: table[index] + 1), torch.ones(3).to("tpu")
    assert compiled(table, torch.tensor([2]).to("tpu")).item() == 2
    with pytest.raises(IndexError, match="aten::index"):
        compiled(table, torch.tensor([3]).to("tpu")).item()


def test_an_op_that_cannot_be_compiled_is_named_with_its_line():
    def function(x):
        return torch.linalg.eig(x + 1)[0]

    pattern = (
        r"(?s)aten::linalg_eig.*test_compiled_functions\.py.*return torch\.linalg\.eig\(x \+ 1\)"
    )
    with pytest.raises(NotImplementedError, match=pattern):
        whole(function)(*on_device((3, 3)))


def test_options_reach_the_compiler(tmp_path, unverified):
    inputs = on_device((2, 2), (2, 2))
    whole(block, options={"xla_dump_to": str(tmp_path)})(*inputs)
    assert list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="xla_no_such_flag"):
        whole(block, options={"xla_no_such_flag": True})(*inputs)
    with pytest.raises(RuntimeError, match='no option "fast"'):
        whole(block, options={"fast": True})(*inputs)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.view(4, -1) * 2,
        lambda x: (x.view(4, -1) * 2).view(2, 2, -1).flatten(1).reshape(-1, 128),
        lambda x: torch.cat([x.view(4, -1), x[:64].view(4, -1)], 1).flatten(),
        lambda x: torch.cat([x[:64].view(4, -1), x.view(4, -1)], 1)[1:3, 5:90] * 2,
        lambda x: torch.stack([x, -x])[1:, 7:] * 2,
    ],
)
def test_long_rows_are_separated_for_a_tpu_without_changing_the_result(program, tmp_path):
    """JAX runs the exported form here, since the CPU platform's own has no need of this."""
    import jax
    import jax.extend

    jax.config.update("jax_platforms", "cpu")
    x = torch.arange(2.0**20)
    torch.tpu.export_stablehlo(program, [x], tmp_path / "program")
    text = (tmp_path / "program").read_text()
    assert "tensor<1x" in text
    backend = jax.extend.backend.get_backend("cpu")
    (device,) = devices = backend.devices()[:1]
    executable = backend.compile_and_load(text, devices)
    (result,) = executable.execute([jax.device_put(x.numpy(), device)])
    assert torch.equal(torch.from_dlpack(result), program(x))


@pytest.mark.parametrize("arguments", [[torch.empty(7, 3)], torch.empty(7, 3)])
def test_export_writes_a_program_and_runs_nothing(arguments, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh()).to("meta")
    with counting() as grown:
        torch.tpu.export_stablehlo(model, arguments, tmp_path / "my model.mlir")
    text = (tmp_path / "my model.mlir").read_text()
    signature = next(line for line in text.splitlines() if "@main" in line)
    assert [part.partition(">")[0] for part in signature.split("tensor<")[1:]] == [
        "5x3xf32",
        "5xf32",
        "7x3xf32",
        "7x5xf32",
    ]
    assert "stablehlo.tanh" in text and grown["executions"] == grown["programs"] == 0


def test_a_view_of_an_input_that_was_written_through_out():
    def function(x, y, z):
        half = x.chunk(2, 1)[1]
        row = half[2]
        torch.add(half, half.cumsum(1), out=half)
        return half, row.fill_(2), row[1::2], y * z

    def program(device, a, b, arrange):
        torch.compiler.reset()
        return (torch.compile(function) if device == "tpu" else function)(*arrange(a, b)), a

    # Alike in all but what they share, so none may be served another's entry in the cache.
    for arrange in (
        lambda a, b: (a[:3], b[0].clone(), b[1].clone()),
        lambda a, b: (a[:3], b[0], b[1]),
        lambda a, b: (a[:3], a[3], b[1]),
        lambda a, b: (a[:3], a[2], b[1]),
        lambda a, b: (a[:3], a[1], b[1]),
        lambda a, b: (a[1:], a[1], a[2]),
    ):
        compare(
            functools.partial(program, arrange=arrange),
            torch.arange(16.0).view(4, 4),
            torch.randn(2, 4),
        )


def test_backward_can_retain_the_graph():
    def program(device, x):
        def function(x):
            return (x @ x).sin().sum()

        y = (torch.compile(function) if device == "tpu" else function)(x.requires_grad_())
        y.backward(retain_graph=True)
        y.backward()
        return x.grad

    for _ in range(2):  # The second comes from AOTAutograd's cache.
        compare(program, torch.randn(4, 4))
        torch.compiler.reset()
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_a_second_process_compiles_nothing_and_skips_aot_autograd(tmp_path):
    script = """
        import torch
        from torch._dynamo.utils import counters
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).to("tpu")
        torch.compile(model)(torch.ones(2, 4).to("tpu")).sum().backward()
        print(model[0].weight.grad.tolist())
        print(torch.tpu.metrics()["compilations"], counters["aot_autograd"]["autograd_cache_hit"])
    """
    caches = {
        "TORCH_TPU_CACHE_DIR": tmp_path / "ours",
        "TORCHINDUCTOR_CACHE_DIR": tmp_path / "torch",
    }
    first, second = (run_python(script, **caches).stdout.splitlines() for _ in range(2))
    assert first[0] == second[0] and first[1].endswith(" 0") and second[1] == "0 1"


def test_draws_keep_their_order_around_custom_ops():
    @torch.library.custom_op("draws::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand_like(x)

    noisy.register_fake(torch.empty_like)

    def draw(x):
        return torch.rand_like(noisy(x + 1)), torch.rand_like(x), noisy(x), torch.rand_like(x)

    x = torch.ones(3, device="tpu")
    torch.manual_seed(0)
    expected = draw(x)
    torch.manual_seed(0)
    torch.testing.assert_close(whole(draw)(x), expected)


def test_a_capture_that_fails_is_counted_and_tried_again():
    failures = [1]

    def flaky(x, diagonal=0):
        if failures and failures.pop():
            raise RuntimeError("just this once")
        return x * 2

    def calls(count):
        with counting() as grown:
            assert all(compiled(x).tolist() == [[3]] for _ in range(count))
        return grown["cpu_fallbacks"]

    x, compiled = torch.ones(1, 1).to("tpu"), whole(lambda x: x.tril() + 1)
    with torch.library._scoped_library("aten", "IMPL") as faults:
        faults.impl("tril", flaky, "PrivateUse1")
        with pytest.warns(UserWarning, match="op by op, because: just this once"):
            assert calls(1) == 1
        assert calls(2) == 0


def test_a_model_can_keep_tensors_from_an_export(tmp_path):
    class Cached(torch.nn.Module):
        def forward(self, x):
            self.table, self.latest = torch.arange(4.0, device=x.device), x + 1
            return x + self.table

    torch.tpu.export_stablehlo(model := Cached(), (torch.ones(4),), tmp_path / "model.mlir")
    assert model.table.add_(1).tolist() == [1, 2, 3, 4]
    for use in (torch.Tensor.cpu, torch.neg):
        with pytest.raises(RuntimeError, match="has no values"):
            use(model.latest)
    total = torch.zeros(4, device="tpu")
    with pytest.raises(RuntimeError, match="its own tensors"):
        torch.tpu.export_stablehlo(total.add_, (torch.ones(4),), tmp_path / "model.mlir")
    assert total.tolist() == [0] * 4


def test_small_graphs_join_the_pending_program_and_a_large_one_is_launched():
    layers = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)) for _ in range(3))
    )
    executions = []

    def program(device, layers, x):
        for layer in layers if device == "tpu" else ():
            layer.compile()
        for _ in range(2):
            with counting() as grown:
                layers(x.sin()).cos().sum().backward()
        executions.append(grown["executions"])
        return [*(each.grad for each in layers.parameters()), *layers.buffers()]

    compare(program, layers, torch.randn(5, 4))
    assert executions[1] == 1

    @torch.compile
    def large(x):
        for _ in range(300):
            x = (x * x).cos()
        return x

    x = torch.ones(2).to("tpu")
    with counting() as grown:
        large(x)
    assert grown["executions"] == 1
