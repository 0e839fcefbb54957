"""Whatever serialises, shares or slices a storage."""

import copy
import io
import pickle

import numpy
import pytest
import torch
import torch.package
from support import EXACT, compare, counting, run_python, to_host
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|TypedStorage)")


def tensors(device):
    base = torch.arange(12.0, device=device).view(3, 4) + 1
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex64)
    return {
        "base": base,
        "view": base.t()[1:, ::2],
        "parameter": nn.Parameter(base * 2),
        "number": base.sum(),
        "empty": base[:0].clone(),
        "conjugate": (base * 1j).conj(),
        **{str(dtype): base.to(dtype) for dtype in dtypes},
    }


# Torch 2.16 reads its legacy format only without weights_only.
def saved(value, path, load=(), **options):
    torch.save(value, path, **options)
    return torch.load(path, **{"weights_only": not options} | dict(load))


def in_memory(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not options)


def packaged(value, path):
    with torch.package.PackageExporter(path) as exporter:
        exporter.extern("**")
        exporter.save_pickle("state", "value.pkl", value)
    return torch.package.PackageImporter(path).load_pickle("state", "value.pkl")


LEGACY = {"_use_new_zipfile_serialization": False}
# Each with whether it keeps views together, as it does on the CPU.
ROUND_TRIPS = {
    "zip": (saved, True),
    "mmap": (lambda value, path: saved(value, path, {"mmap": True}), True),
    "protocol 4": (
        lambda x, path: saved(x, path, {"weights_only": False}, pickle_protocol=4),
        True,
    ),
    "legacy": (lambda value, path: saved(value, path, **LEGACY), True),
    "legacy in memory": (lambda value, path: in_memory(value, **LEGACY), True),
    "package": (packaged, True),
    "deepcopy": (lambda value, path: copy.deepcopy(value), True),
    "pickle": (lambda value, path: pickle.loads(pickle.dumps(value)), False),
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_a_round_trip_keeps_values_views_and_ties(name, tmp_path):
    round_trip, keeps_views = ROUND_TRIPS[name]

    def program(device):
        loaded = round_trip(tensors(device), tmp_path / f"{device}.pt")
        assert type(loaded["parameter"]) is nn.Parameter and loaded["view"].stride() == (1, 8)
        loaded["base"].add_(100)
        assert (loaded["view"][0, 0].item() == 102) == keeps_views
        return loaded

    compare(program, **EXACT)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_a_file_moves_between_the_host_and_the_device(options, tmp_path):
    expected = tensors("cpu")
    there = saved(expected, tmp_path / "a", {"map_location": "tpu"}, **options)
    back = saved(there, tmp_path / "b", {"map_location": "cpu"}, **options)
    torch.testing.assert_close([to_host(there), back], [expected, expected], **EXACT)


def test_a_storage_can_be_read_written_and_sliced():
    def program(device, floats, octets):
        octets.untyped_storage()[1] = 9
        octets.untyped_storage()[5:7] = 3
        floats.storage()[2] = 7.0
        middle = floats.untyped_storage()[4:][4:12]
        window = floats.new_empty(0).set_(middle)
        window += 1
        floats.untyped_storage()[:4].copy_(middle[4:])
        swapped = floats.untyped_storage().clone()
        swapped.byteswap(torch.float32)
        listed = [floats.storage()[2], octets.untyped_storage()[1], *middle.cpu(), *swapped]
        again = pickle.loads(pickle.dumps(floats.storage()))
        return floats, octets, window, listed, again.tolist()

    compare(program, torch.arange(5.0), torch.zeros(8, dtype=torch.uint8), **EXACT)


def test_reading_elements_in_turn_downloads_once():
    x = torch.arange(128.0).to("tpu")
    with counting() as grown:
        assert [each.item() for each in x] == list(range(128))
        assert x.add_(1)[5].item() == 6
    assert grown["bytes_to_host"] == 2 * x.nbytes


def test_dlpack_shares_memory_or_copies_to_the_host():
    x = torch.arange(6.0, device="tpu") + 1
    assert torch.from_dlpack(x, device="cpu").tolist() == [1, 2, 3, 4, 5, 6]
    assert numpy.from_dlpack(x[1::2], device="cpu").tolist() == [2, 4, 6]
    assert torch.from_dlpack(numpy.ones(2), device="tpu").device == x.device
    with pytest.raises((RuntimeError, BufferError), match="device"):
        numpy.from_dlpack(x)
    torch.from_dlpack(x[2:], copy=True).zero_()
    torch.from_dlpack(x[4:]).mul_(2)
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.view(2, 3).t()))[0] = 0
    assert x.tolist() == [0, 2, 3, 0, 10, 12]
    assert torch.from_dlpack(x + 1)[1].item() == 3 and torch.from_dlpack(x[:0]).add_(1).numel() == 0


def test_tensors_travel_between_processes(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import pytest, torch, torch.multiprocessing as mp

def squares(x):
    return x.device.type, x.detach()[1:] ** 2

def produce(queue):
    queue.put(torch.ones(2, device="tpu") * 3)

if __name__ == "__main__":
    x, spawn = torch.nn.Parameter(torch.arange(4.0, device="tpu")), mp.get_context("spawn")
    with spawn.Pool(1) as pool:
        kind, result = pool.apply_async(squares, (x,)).get(120)
        assert kind == result.device.type == "tpu" and result.tolist() == [1, 4, 9]
        with pytest.warns(UserWarning, match="gets a copy"):
            pool.apply_async(squares, (x.share_memory_(),)).get(120)
    # The sender has ended before its tensor is taken.
    queue = spawn.Queue()
    (process := spawn.Process(target=produce, args=(queue,))).start()
    process.join()
    assert queue.get(timeout=60).tolist() == [3, 3]
    with mp.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(squares, (x + 0).detach()[None].unbind()).get(120)[0] == "cpu"
""")
    assert "spawn" in run_python(script).stderr


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="Torch 2.16 removed TorchScript.")
def test_a_traced_model_follows_its_input_and_survives_saving():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()

    @torch.no_grad()
    def program(device, model, example, other):
        torch.jit.save(torch.jit.trace(model, example), file := io.BytesIO())
        return torch.jit.load(io.BytesIO(file.getvalue()))(other)

    compare(program, model, torch.randn(1, 3, 8, 8), torch.randn(1, 3, 8, 8))


def test_an_exported_program_survives_saving():
    def program(device, model, example, other):
        torch.export.save(torch.export.export(model, (example,)), file := io.BytesIO())
        return torch.export.load(io.BytesIO(file.getvalue())).module()(other)

    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
    compare(program, model, torch.randn(3, 4), torch.randn(3, 4))


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_cache_of_compiled_graphs_takes_constants_on_the_device():
    def shifted(x):
        return x + torch.tensor([1.0, 2.0], device=x.device)

    for _ in range(2):
        torch.compiler.reset()
        assert torch.compile(shifted)(torch.ones(2, device="tpu")).tolist() == [2, 3]
    counts = torch._dynamo.utils.counters["aot_autograd"]
    assert (counts["autograd_cache_saved"], counts["autograd_cache_hit"]) == (1, 1)
