"""The names of Google's backend, and those that CUDA and XPU share."""

import importlib
import inspect
import operator
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
import tpu_text
from support import compare, counting, forget_programs, run_python
from torch.testing import assert_close

import torch_tpu
from torch_tpu._api import hardware, refusals, topology

Mode = torch.tpu.EagerMode


def test_every_name_that_cuda_and_xpu_share_is_here_or_says_why_not():
    def own(module):
        values = {name: getattr(module, name) for name in dir(module) if name[0] != "_"}
        return set(module.__all__) | {
            name
            for name, value in values.items()
            if inspect.ismodule(value) and value.__name__.startswith(module.__name__)
        }

    shared = own(torch.cuda) & own(torch.xpu)
    assert len(shared) > 60
    missing = {name for name in shared if not hasattr(torch.tpu, name)}
    assert missing == shared & set(refusals.WITHOUT_MEANING)
    assert shared - missing <= set(dir(torch.tpu))
    with pytest.raises(AttributeError, match="no sensors"):
        torch.tpu.temperature()
    for name in ("memory", "random", "streams", "graphs"):
        ours = importlib.import_module(f"torch.tpu.{name}")
        assert all(getattr(ours, x) is getattr(torch.tpu, x) for x in ours.__all__ if x[0] != "_")


def test_the_smaller_shared_names():
    assert torch.bfloat16 in torch.tpu.get_device_capability()["supported_dtypes"]
    assert "v6e" in torch.tpu.get_arch_list() and not torch.tpu.can_device_access_peer(0, 0)
    assert 0 <= torch.tpu.device_memory_used() <= torch.tpu.mem_get_info()[1]
    context = torch.tpu.StreamContext(side := torch.tpu.Stream(pinned="dense"))
    for _ in range(2):
        with context:
            assert torch.tpu.current_stream() == side and side.is_dense and not side.is_sparse
        assert torch.tpu.current_stream() != side


@pytest.fixture
def restored_mode():
    yield
    torch.tpu.set_eager_mode(Mode.DEFER_AND_FUSE)


def test_googles_forms_of_the_mode_and_our_released_ones(restored_mode):
    from torch.tpu import eager_mode

    from torch_tpu._internal import execution_mode

    for block in (torch.tpu.set_eager_mode, torch.tpu.eager_mode, eager_mode):
        with block(Mode.DEFER_NEVER), counting() as grown:
            assert torch.tpu.eager_mode is torch.tpu.get_eager_mode() is Mode.DEFER_NEVER
            torch.ones(2, device="tpu").sin()
        assert grown["executions"] == 2 and torch.tpu.eager_mode is Mode.DEFER_AND_FUSE
        decorated = block(Mode.DEFER_NEVER)(torch.tpu.get_eager_mode)
        assert torch.tpu.eager_mode is Mode.DEFER_AND_FUSE
        assert decorated() is decorated() is Mode.DEFER_NEVER

    torch.tpu.set_eager_mode(Mode.DEFER_NEVER)
    assert execution_mode.eager_mode is Mode.DEFER_NEVER
    torch.tpu.eager_mode = Mode.DEFER_NEVER_AND_LAUNCH_BLOCKING
    assert torch.tpu.get_eager_mode() is Mode.DEFER_NEVER_AND_LAUNCH_BLOCKING
    with pickle.loads(pickle.dumps(torch.tpu.eager_mode))(Mode.DEFER_NEVER):
        assert torch.tpu.eager_mode is Mode.DEFER_NEVER
    with pytest.raises(TypeError, match="EagerMode"):
        torch.tpu.eager_mode = "fast"


def text_of(program):
    forget_programs()
    with tpu_text.checking() as texts:
        program().cpu()
    return "".join(texts)


@pytest.mark.parametrize("mode", torch.tpu.Precision)
def test_precision_overrides_pytorchs_switches(mode):
    x = torch.ones(2, 2, 3, 3).to("tpu")

    def program():
        with torch.tpu.precision(mode):
            inside = (x @ x).sum() + F.conv2d(x, x).sum()
        return inside

    assert re.findall(r"<precision (\w+)>", text_of(program)) == [mode.name] * 4
    assert "HIGHEST" in text_of(lambda: x @ x)


def test_compiler_options_hold_for_the_ops_of_their_block(tmp_path):
    x = torch.ones(3).to("tpu")
    options = {"xla_dump_to": str(tmp_path), "xla_optimization_level": "O1"}
    before = x.tan()
    block = torch.tpu.compiler.custom_compiler_options
    with block(options), block({"xla_cpu_enable_fast_math": "false"}):
        inside = x.sin()
    assert_close((before + inside + x.cos()).cpu(), sum(f(x.cpu()) for f in OPS))
    dumped = "".join(file.read_text() for file in tmp_path.glob("*before_optimizations.txt"))
    assert [word in dumped for word in (" tan(", " sine(", " cosine(")] == [False, True, False]


OPS = torch.tan, torch.sin, torch.cos


@pytest.mark.parametrize("bad", [{"xla_no_such_option": "1"}, {"xla_optimization_level": "O9"}])
def test_a_bad_compiler_option_is_refused_at_once(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        torch.tpu.compiler.custom_compiler_options(bad).__enter__()
    assert torch.ones(2, device="tpu").sum().item() == 2


def test_excess_precision_reaches_the_compiler(tmp_path):
    def told(folder):
        with torch.tpu.compiler.custom_compiler_options({"xla_dump_to": str(folder)}):
            torch.ones(2).to("tpu").sin().cpu()
        return "".join(file.read_text() for file in folder.glob("*debug_options"))

    # The dump lists what differs from XLA's defaults, which allow it.
    assert "xla_allow_excess_precision: false" in told(tmp_path / "exact")
    torch.tpu.allow_excess_precision = True
    try:
        assert torch.tpu.allow_excess_precision
        assert "xla_allow_excess_precision: false" not in told(tmp_path / "excess") != ""
    finally:
        torch.tpu.allow_excess_precision = False


def test_properties_of_this_platform_and_of_a_chip():
    here = torch.tpu.get_device_properties()
    assert here.version is here.hbm_bytes_per_chip is None and here.multi_processor_count == 1
    chip = hardware.describe("TPU7x", 1, torch.tpu.TpuVersion.V7)
    assert (chip.devices_per_chip, chip.hbm_bytes_per_device) == (2, 96 << 30)
    assert chip.bf16_flops_per_device * 2 == chip.bf16_flops_per_chip == 2307 * 10**12
    assert torch.tpu.__version__ == importlib.metadata.version("open-torch-tpu")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_pooling_without_indices(rank, batch):
    window = [[3] * rank, [2] * rank, [1] * rank, [1] * rank, True]
    name = f"max_pool{rank}d"

    def program(device, x):
        if device == "cpu":
            y = getattr(F, name)(x.requires_grad_(), *window)
            return y.detach(), torch.autograd.grad(y, x, y.detach())[0]
        y = getattr(torch.tpu.ops, name)(x.requires_grad_(), *window)
        assert not y.requires_grad
        return y, getattr(torch.tpu.ops, f"{name}_backward")(y, x, *window)

    compare(program, torch.randn(*batch, 2, *[6] * rank))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_barrier_is_an_identity_in_the_program(compiled, fresh_dynamo):
    barrier = torch.tpu.ops.optimization_barrier

    def step(x, y):
        a, b = barrier([x.sin(), y * 2])
        return (a * b.sum()).sum()

    x, y = torch.ones(3, device="tpu", requires_grad=True), torch.arange(2, device="tpu")
    run = torch.compile(step, fullgraph=True) if compiled else step
    with counting() as grown:
        text = text_of(lambda: torch.autograd.grad(run(x, y), x)[0])
    assert "optimization_barrier" in text and grown["executions"] == 1
    assert_close(torch.autograd.grad(run(x, y), x)[0].cpu(), 2 * torch.ones(3).cos())


def test_jagged_values_are_aligned_and_stripped():
    values = torch.randn(5, 2).to("tpu").requires_grad_()
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]).to("tpu"))
    aligned = torch.tpu.ops.align_jagged_to_multiple(jagged, 4, padding_value=7)
    assert aligned.shape == jagged.shape and aligned.values()[5:].tolist() == [[7, 7]] * 3
    for count in (None, 5):
        stripped = torch.tpu.ops.strip_jagged_padding(aligned * 2, count)
        assert_close(stripped.values(), values * 2)
    assert torch.autograd.grad(stripped.values().sum(), values)[0].tolist() == [[2, 2]] * 5
    with pytest.raises(ValueError, match="expected a tensor of layout"):
        torch.tpu.ops.align_jagged_to_multiple(values)


def test_neighbours_in_a_mesh_are_neighbours_in_the_slice():
    places = [(i % 4, i // 4, 0) for i in torch.randperm(16).tolist()]
    ranks = [topology.Rank(i, "TPU v4", place) for i, place in enumerate(places)]
    coords = torch.tensor(places)[topology.arrange(ranks, (4, 4))]
    assert all((coords.diff(dim=dim).abs().sum(2) == 1).all() for dim in (0, 1))


@pytest.mark.parametrize(
    ("call", "alternative"),
    [
        (lambda: torch.tpu.ops.sparse_dense_matmul_grad_with_adam(), "EmbeddingBag"),
        (lambda: torch.tpu.Stream(pinned="sparse"), "EmbeddingBag"),
        (lambda: torch.tpu.TpuLayout([1, 0]), "jax_op"),
        (lambda: torch.tpu.get_device_layout_if_materialized(None), "jax_op"),
        (lambda: setattr(torch.tpu.distributed, "window_num_stripes", 2), "batch_isend_irecv"),
    ],
)
def test_what_needs_hardware_says_so(call, alternative):
    with pytest.raises(NotImplementedError, match=f"is not offered: .*{alternative}"):
        call()


def test_the_private_paths_of_clients(fresh_dynamo, monkeypatch):
    from torch_tpu._internal import execution_mode, sync
    from torch_tpu._internal.compile import TpuBackend

    importlib.import_module("torch_tpu._loader").load()
    assert operator.attrgetter("_internal.compile._backend.TpuBackend")(torch_tpu) is TpuBackend
    x = torch.ones(3).to("tpu")
    torch.tpu._clear_cache()
    with counting() as grown:
        for wait in (False, True):
            y = torch.compile(torch.sin, backend=TpuBackend(dynamism=True))(x)
            sync.synchronize(y if wait else [y], wait=wait)
    assert grown["executions"] == 2 and torch.tpu._get_cache_misses() == 1
    assert torch.tpu._get_cache_stats() == (2, 1)

    monkeypatch.setenv("TORCH_TPU_FALLBACK", "error")
    assert not execution_mode.enable_cpu_fallback
    execution_mode.enable_cpu_fallback = True
    assert execution_mode.enable_cpu_fallback


def test_googles_settings_warn_and_the_hardware_is_asked_without_a_start():
    script = """
        import torch
        from torch_tpu._internal.utils import hardware

        print(hardware.get_tpu_topology(4), hardware.get_hbm_bytes_per_device())
        assert hardware.get_tpu_device_name() == "TPU v6e" and not torch.tpu.is_initialized()
        torch.tpu.init()
    """
    child = run_python(script, TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT="x", TORCH_TPU_BASE_PORT=1)
    assert child.stdout == "None None\n" and "BASE_PORT" not in child.stderr
    assert "CACHE_ROOT has no effect: set TORCH_TPU_CACHE_DIR" in child.stderr
