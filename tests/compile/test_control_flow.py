"""cond, while_loop, scan, map and associative_scan, compiled and in eager mode."""

import functools

import pytest
import torch
from support import compare, counting, padding, to_host
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
whole = functools.partial(torch.compile, backend="tpu", fullgraph=True)


def as_it_is(function):
    return function


in_both_modes = pytest.mark.parametrize("compiler", [whole, as_it_is], ids=["compiled", "eager"])


@pytest.fixture(autouse=True)
def without_padding():
    """An uploaded tensor is padded by way of the host, which would count as a read."""
    with padding("off"):
        yield


def on_device(*tensors):
    tensors = [x.to("tpu") for x in tensors]
    torch.tpu.synchronize()
    return tensors


def assert_recorded(function, *inputs, compiled=None):
    """One execution that reads nothing and gives what the CPU does. Returns the metrics."""
    compiled, arguments = whole(function) if compiled is None else compiled, on_device(*inputs)
    with counting() as grown:
        results = compiled(*arguments)
        torch.tpu.synchronize()
    assert (grown["executions"], grown["bytes_to_host"]) == (1, 0)
    torch.testing.assert_close(to_host(results), function(*inputs), rtol=1e-4, atol=1e-5)
    return grown


def compare_gradients(function, *inputs, compiler=whole, reference=None):
    """Returns the metrics of both passes."""
    counts = {}

    def program(device, *inputs):
        leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        run = (reference or function) if device == "cpu" else compiler(function)
        with counting() as grown:
            y = run(*inputs)
            gradients = torch.autograd.grad(y.sin().sum(), leaves)
        counts.update(grown)
        return y, gradients

    compare(program, *inputs)
    return counts


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.cos(), (x * 2,)) + 1


def repeat(x, turns):
    start = (torch.zeros_like(turns), x)
    return torch.while_loop(lambda i, x: i < turns, lambda i, x: (i + 1, x.sin() * 2), start)[1]


def recur(xs, w, **options):
    def step(state, x):
        state = (state @ w + x).tanh()
        return state, state * 2

    last, states = scan(step, torch.zeros_like(w[0]), xs, **options)
    return states + last.sum()


def recur_in_python(xs, w):
    states = [torch.zeros_like(w[0])]
    for x in xs:
        states.append((states[-1] @ w + x).tanh())
    return torch.stack(states[1:]) * 2 + states[-1].sum()


def each_row(xs, w):
    return map_rows(lambda x, w: (x @ w).softmax(0), xs, w)


@in_both_modes
@pytest.mark.parametrize("function", [branch, repeat, recur, each_row])
def test_a_call_is_one_execution_and_reads_nothing(function, compiler):
    compiled = compiler(function)
    # What Dynamo holds on to after it has traced makes the first eager program a different one.
    for sign, turns in ((1, 2), (1, 5), (-1, 0)):
        other = torch.tensor(turns) if function is repeat else torch.randn(3, 3)
        grown = assert_recorded(function, sign * torch.rand(4, 3), other, compiled=compiled)
    assert grown["programs"] == 0


@in_both_modes
@pytest.mark.parametrize(
    ("function", "sign", "reference"),
    [
        (branch, 1, lambda x, w: (x * 2 @ w).sin() + 1),
        (branch, -1, lambda x, w: (x * 2).cos() + 1 + 0 * w.sum()),
        (recur, 1, recur_in_python),
        (each_row, 1, lambda xs, w: (xs @ w).softmax(1)),
    ],
    ids=["true", "false", "scan", "map"],
)
def test_gradients_read_nothing(function, sign, reference, compiler):
    inputs = sign * torch.rand(4, 3), torch.randn(3, 3)
    grown = compare_gradients(function, *inputs, compiler=compiler, reference=reference)
    assert grown["bytes_to_host"] == 0


def test_the_gradient_of_a_while_loop_runs_from_python():
    for turns in (1, 5):
        assert compare_gradients(repeat, torch.randn(4), torch.tensor(turns))["bytes_to_host"] > 0


def test_nested_bodies_reach_parameters_and_carry_pytrees():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def forward(self, xs):
            def shrink(x):
                return torch.while_loop(lambda x: x.norm() > 1, lambda x: (x / 2,), (x * 9,))[0]

            def step(state, row):
                x = torch.cond(row["x"].sum() > 0, shrink, self.layer, (row["x"] + state["x"],))
                return {"x": x, "n": state["n"] + 1}, (x * row["scale"], state["n"] * 2)

            start = {"x": xs[0] * 0, "n": xs.new_zeros((), dtype=torch.int32)}
            return scan(step, start, {"x": xs, "scale": xs[:, 0].exp()})

    model, xs = Model().requires_grad_(False), torch.randn(6, 3)
    xs[:2] = torch.tensor([[1.0], [-1.0]])
    moved = Model().requires_grad_(False).to("tpu")
    moved.load_state_dict(model.state_dict())
    assert_recorded(model, xs, compiled=whole(moved))


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_along_another_dimension(reverse):
    function = functools.partial(recur, dim=1, reverse=reverse)
    assert_recorded(function, torch.randn(3, 5), torch.randn(3, 3))


@in_both_modes
def test_a_body_may_view_what_has_other_strides(compiler):
    def function(x):
        return torch.cond(
            x.sum() > 0, lambda x: x.t().view(-1) + 1, lambda x: x.flatten() * 2, (x.t(),)
        )

    assert_recorded(function, torch.rand(2, 3), compiled=compiler(function))


@in_both_modes
def test_autocast_and_literals_reach_a_body(compiler):
    def function(x):
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            return torch.cond(x.sum() > 0, lambda: x @ x * torch.tensor(2.0), lambda: -x @ x)

    assert_recorded(function, torch.ones(3, 3), compiled=compiler(function))


def test_carried_integers_stay_on_the_device():
    def function(xs):
        def turn(i, total):
            total = torch.cond(i % 2 == 0, torch.sin, torch.cos, (total,))
            return i + 1, total + xs.select(0, i) * i

        return torch.while_loop(lambda i, _: i < xs.size(0), turn, (0, xs[0] * 0))[1]

    assert_recorded(function, torch.randn(5, 3))


def test_a_carried_integer_is_read_once_if_it_is_returned():
    def function(x):
        return torch.while_loop(lambda _, x: x.sum() < 99, lambda i, x: (i + 1, x * 2), (0, x))

    (x,) = on_device(torch.ones(3))
    with counting() as grown:
        turns, y = whole(function)(x)
    assert (turns, grown["bytes_to_host"], y.tolist()) == (6, 8, [64] * 3)
    assert function(x)[0] == 6


def test_an_index_from_item_stays_on_the_device():
    def function(xs):
        def turn(i, total):
            return i + 1, total.sin() + xs.select(0, i.item())

        start = xs.new_zeros((), dtype=torch.int64), xs[0] * 0
        return torch.while_loop(lambda i, _: i < xs.size(0), turn, start)[1]

    assert_recorded(function, torch.randn(5, 3))


@pytest.mark.filterwarnings("ignore:Pred is a Python constant")
@pytest.mark.parametrize(
    "predicate", [lambda x: True, lambda x: x.size(0) > 4], ids=["constant", "symbolic"]
)
def test_predicates_that_the_host_knows(predicate):
    def function(x):
        return torch.cond(predicate(x), torch.sin, torch.cos, (x + 1,)) * 2

    compiled = whole(function, dynamic=True)
    for size in (3, 6):
        assert_recorded(function, torch.randn(size), compiled=compiled)


def run_on_several_sizes(function, other):
    """Returns the number of programs that each size took."""
    compiled, programs = whole(function, dynamic=True), []
    with padding("poisoned"):
        for size in (9, 10, 11, 12):
            x = torch.randn(size, 3)
            arguments = on_device(x, other)
            with counting() as grown:
                y = compiled(*arguments)
                torch.tpu.synchronize()
            assert grown["executions"] == 1
            torch.testing.assert_close(y.cpu(), function(x, other))
            programs.append(grown["programs"])
    return programs


def test_sizes_that_change_share_programs():
    assert run_on_several_sizes(branch, torch.randn(3, 3))[-2:] == [0, 0]
    assert run_on_several_sizes(repeat, torch.tensor(3))[-2:] == [0, 0]


def test_a_scan_whose_length_changes():
    assert run_on_several_sizes(recur, torch.randn(3, 3))[-2:] == [0, 0]


def in_pairs(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]


@pytest.mark.parametrize(
    ("mode", "reverse", "compiler"),
    [("pointwise", True, whole), ("pointwise", False, as_it_is), ("generic", False, whole)],
)
def test_associative_scan(mode, reverse, compiler):
    def function(a, b, mode=mode):
        return associative_scan(in_pairs, (a, b), 1, reverse=reverse, combine_mode=mode)[1]

    inputs = torch.rand(2, 5), torch.randn(2, 5)
    reference = functools.partial(function, mode="generic")
    grown = compare_gradients(function, *inputs, compiler=compiler, reference=reference)
    assert grown["bytes_to_host"] == 0


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="Its CPU takes that mode too.")
def test_the_cpu_still_refuses_the_pointwise_mode():
    with pytest.raises(ValueError, match="pointwise"):
        associative_scan(torch.add, torch.ones(3), 0)


def exported(function, inputs, tmp_path):
    torch.tpu.export_stablehlo(function, inputs, tmp_path / "model.mlir")
    return (tmp_path / "model.mlir").read_text()


def test_export_keeps_branches_and_loops(tmp_path):
    x, w = torch.empty(4, 3), torch.empty(3, 3)
    assert "stablehlo.if" in exported(branch, (x, w), tmp_path)
    assert "stablehlo.while" in exported(repeat, (x, torch.tensor(1)), tmp_path)


def test_a_program_does_not_grow_with_the_turns(tmp_path):
    def lines(function, turns):
        return exported(function, (torch.empty(turns, 3), torch.empty(3, 3)), tmp_path).count("\n")

    def sums(xs, _):
        return associative_scan(torch.add, xs, 0)

    assert lines(recur, 5) == lines(recur, 5000)
    assert lines(sums, 4096) < 2.5 * lines(sums, 64)


def test_each_turn_draws_other_numbers():
    def function(xs):
        def draw(total):
            return torch.cond(total.sum() >= 0, torch.rand_like, torch.zeros_like, (total,))

        def step(state, _):
            start = xs.new_zeros(()), state * 0, state * 0
            _, a, b = torch.while_loop(
                lambda i, a, b: i < 2, lambda i, a, b: (i + 1, b + 0, draw(b)), start
            )
            return state + 0, torch.stack([a, b, torch.rand(4, device=xs.device)])

        return scan(step, xs[0] * 0, xs)[1]

    compiled, (xs,) = whole(function), on_device(torch.ones(5, 4))
    torch.manual_seed(0)
    with counting() as grown:
        first, second = compiled(xs), compiled(xs)
    assert grown["bytes_to_host"] == 0
    assert torch.cat([first, second]).cpu().unique().numel() == 2 * 5 * 3 * 4
    torch.manual_seed(0)
    assert torch.equal(function(xs).cpu(), first.cpu())


def index_in_a_branch(x, index, on):
    return torch.cond(on, lambda: x[index] * 2, lambda: x[:1] + 1)


def index_in_the_other_branch(x, index, on):
    return torch.cond(~on, lambda: x[:1] + 1, lambda: x[index] * 2)


def index_in_a_loop(x, index, on):
    # The index does not depend on what is carried.
    return torch.while_loop(
        lambda on, _: on.clone(), lambda on, y: (~on, y + x[index]), (on, x[:1] * 1)
    )[1]


def index_in_a_nested_branch(x, index, on):
    return map_rows(lambda row: index_in_a_branch(x, index, on) + row, x * 2)


def assertion_in_a_branch(x, index, on):
    def asserting():
        torch._assert_async(index.sum() < 3, "too large")
        return x * 2

    return torch.cond(on, asserting, lambda: x + 1)


def assertion_in_a_loop(x, index, on):
    def turn(on, y):
        torch._assert_async(index.sum() < 3, "too large")
        return ~on, y * 2

    return torch.while_loop(lambda on, _: on.clone(), turn, (on, x))[1]


@in_both_modes
@pytest.mark.parametrize(
    "function",
    [
        index_in_a_branch,
        index_in_the_other_branch,
        index_in_a_loop,
        index_in_a_nested_branch,
        assertion_in_a_branch,
        assertion_in_a_loop,
    ],
)
def test_a_check_fails_only_in_a_body_that_runs(function, compiler):
    compiled, x = compiler(function), torch.randn(3)
    assert_recorded(function, x, torch.tensor([2]), torch.tensor(True), compiled=compiled)
    assert_recorded(function, x, torch.tensor([7]), torch.tensor(False), compiled=compiled)
    arguments = on_device(x, torch.tensor([7]), torch.tensor(True))
    is_index = function.__name__.startswith("index")
    with pytest.raises(IndexError if is_index else RuntimeError, match=r"range|ssert"):
        y = compiled(*arguments)
        y.cpu() if is_index else torch.tpu.synchronize()


def test_an_index_out_of_range_ends_a_loop():
    def first_zero(x):
        start = x.new_zeros(1, dtype=torch.int64)
        return torch.while_loop(lambda i: x[i].sum() != 0, lambda i: (i + 1,), (start,))[0]

    compiled = whole(first_zero)
    assert_recorded(first_zero, torch.tensor([1.0, 2, 0]), compiled=compiled)
    with pytest.raises(IndexError):
        compiled(*on_device(torch.ones(3))).cpu()


@in_both_modes
def test_a_custom_op_in_a_body_runs_on_every_turn(compiler):
    calls = []

    @torch.library.custom_op("control_flow::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.device.type)
        return x + 1

    noted.register_fake(torch.empty_like)

    def function(x):
        return torch.while_loop(lambda x: x.sum() < 6, lambda x: (noted(x),), (x,))[0]

    compiled, (x,) = compiler(function), on_device(torch.zeros(2))
    assert [compiled(x).tolist() for _ in range(2)] == [[3, 3]] * 2
    assert calls == ["tpu"] * 6


def of_two_sizes(x):
    return torch.cond(x.sum() > 0, lambda: x[:2] * 2, lambda: x + 1) * 3


def with_a_size_from_data(x):
    return torch.cond(x.sum() > 0, lambda: x[x > 1].sum(), lambda: x.sum())


def with_a_counter_on_the_cpu(x):
    return torch.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, x * 2), (torch.tensor(0), x))[
        1
    ]


def with_an_integer_as_a_size(x):
    def turn(i, y):
        return i + 1, y + y.new_ones(i).sum()

    return torch.while_loop(lambda i, _: i < 3, turn, (0, x))[1]


def writing_to_an_input(x):
    with torch.no_grad():
        return torch.cond(x.sum() > 0, lambda x: x.add_(1) * 2, lambda x: x * 3, (x,)) + x


@in_both_modes
@pytest.mark.parametrize(
    "function",
    [
        of_two_sizes,
        with_a_size_from_data,
        with_a_counter_on_the_cpu,
        with_an_integer_as_a_size,
        writing_to_an_input,
    ],
)
def test_what_cannot_be_recorded_runs_from_python(function, compiler):
    compiled = compiler(function)
    for sign in (1, -1):
        x = sign * torch.arange(4.0)
        compare(lambda device, x: (function if device == "cpu" else compiled)(x), x)


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_fallback_in_a_body_is_counted_or_refused(monkeypatch):
    def function(x):
        return torch.cond(x.sum() > 0, lambda: torch.linalg.eig(x)[0].abs(), lambda: x[0] * 2)

    compiled, (x,) = whole(function), on_device(torch.eye(2) * 3)
    assert compiled(-x).tolist() == [-6, 0]
    with pytest.raises(NotImplementedError, match="linalg_eig"):
        compiled(x)
    monkeypatch.setenv("TORCH_TPU_FALLBACK", "warn")
    with counting() as grown:
        assert compiled(x).tolist() == [3, 3]
    assert grown["cpu_fallbacks"] == 1
