"""Many threads, steps, programs and ops; and checkpoints that cross devices."""

import concurrent.futures
import copy
import json
import pathlib
import zipfile

import pytest
import safetensors.torch
import tiny_models
import torch
from support import EXACT, run_python, to_host
from tiny_models import tokens
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("unverified")


def small_model():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Tanh(), torch.nn.Linear(8, 9))
    model[2].weight = model[0].weight
    return model


def train(model, optimizer, steps):
    batch = torch.arange(9, device=model[0].weight.device)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), batch.flip(0)).backward()
        optimizer.step()
    return [x.detach().cpu() for x in model.parameters()]


@pytest.mark.slow
def test_eight_threads_train_generate_and_load_at_once(tmp_path):
    small, language, prompt = small_model(), tiny_models.gpt2().eval(), tokens(1, 5)
    safetensors.torch.save_model(language, tmp_path / "weights")

    def training(device):
        model = copy.deepcopy(small).to(device)
        return train(model, torch.optim.SGD(model.parameters(), 0.1), 5)

    def generating(device):
        return copy.deepcopy(language).to(device).generate(prompt.to(device), max_length=9).cpu()

    def loading(device):
        state = safetensors.torch.load_file(tmp_path / "weights", device)
        return [(state[name] * 2).cpu() for name in sorted(state)]

    jobs = [training, generating, loading] * 2 + [training, generating]
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as threads:
        results = list(threads.map(lambda job: job("tpu"), jobs))
    assert_close(results, [job("cpu") for job in jobs])


def test_checkpoints_cross_between_devices_with_their_structure(tmp_path):
    def start(device):
        torch.manual_seed(0)
        model = small_model().to(device)
        return model, torch.optim.AdamW(model.parameters(), 0.1)

    expected = train(*start("cpu"), 6)
    model, optimizer = start("tpu")
    train(model, optimizer, 2)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state | {"view": model[0].weight.detach()[2:, ::2].t()}, tmp_path / "tpu.pt")
    safetensors.torch.save_model(model, tmp_path / "weights")

    without_the_package = """
        import sys, torch, safetensors.torch, torch.nn as nn
        assert not hasattr(torch, "tpu")
        model = nn.Sequential(nn.Embedding(9, 8), nn.Tanh(), nn.Linear(8, 9))
        model[2].weight = model[0].weight
        state = torch.load(f"{sys.argv[1]}/tpu.pt", map_location="cpu")
        safetensors.torch.load_model(model, f"{sys.argv[1]}/weights")
        torch.testing.assert_close(model.state_dict(), state["model"], rtol=0, atol=0)
        optimizer, batch = torch.optim.AdamW(model.parameters()), torch.arange(9)
        optimizer.load_state_dict(state["optimizer"])
        for _ in range(2):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), batch.flip(0)).backward()
            optimizer.step()
        state["model"]["2.weight"].copy_(model[0].weight.detach())
        state["model"]["2.bias"].copy_(model[2].bias.detach())
        # As from a GPU: a checkpoint has no other trace of its device than this tag.
        torch.serialization.register_package(0, lambda _: "cuda:0", lambda *_: None)
        torch.save(state | {"optimizer": optimizer.state_dict()}, f"{sys.argv[1]}/cuda.pt")
    """
    run_python(without_the_package, tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert b"cuda:0" in zipfile.ZipFile(tmp_path / "cuda.pt").read("cuda/data.pkl")

    state = torch.load(tmp_path / "cuda.pt", map_location="tpu")
    weights = state["model"]
    assert weights["0.weight"].data_ptr() == weights["2.weight"].data_ptr()
    assert state["view"].untyped_storage().data_ptr() == weights["0.weight"].data_ptr()
    assert_close(to_host(state["view"]), weights["0.weight"].cpu()[2:, ::2].t(), **EXACT)
    model, optimizer = start("tpu")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state["optimizer"])
    assert_close(train(model, optimizer, 2), expected, rtol=1e-4, atol=1e-5)


MOST_MAPPINGS = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())


@pytest.mark.skipif(MOST_MAPPINGS > 1 << 21, reason="this system's limit cannot be reached")
def test_programs_are_dropped_before_the_mappings_run_out():
    """Kept, these programs would need more than the 4,000 that are left."""
    script = """
        import mmap, sys, torch
        x = torch.ones(4, 4, device="tpu")
        x.sum().item()
        free = int(sys.argv[1]) - len(open("/proc/self/maps").readlines())
        held = [mmap.mmap(-1, 1) for _ in range(free - 4000)]
        for number in range(256, 356):
            y = x
            for bit in f"{number:b}":
                y = y.softmax(int(bit))
            assert y.sum().item() == 4
    """
    run_python(script, MOST_MAPPINGS, TORCH_TPU_CACHE_DIR="off")


RESIDENT = """
    import json, torch
    marks = []
    def mark():
        torch.tpu.synchronize()
        marks.append(int(open("/proc/self/statm").read().split()[1]) >> 8)
"""
LOOPS = {
    "10,000 training steps": """
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Dropout(), torch.nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.to("tpu").parameters())
    for step in range(1, 11_001):
        x, y = torch.randn(16, 32).to("tpu"), torch.randint(0, 4, (16,)).to("tpu")
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 1000 == 0:
            mark()
    """,
    "2,000 programs once the cache is full": """
    x = torch.ones(4).to("tpu")
    for number in range(1, 2_751):
        y = x
        for bit in f"{number + 4096:b}":
            y = y + x if bit == "1" else y * x
        y.cpu()
        if number >= 750 and number % 250 == 0:
            mark()
    assert torch.tpu.metrics()["compilations"] == 2_750
    """,
    "a million ops with no read": """
    x = torch.ones(4).to("tpu")
    for step in range(1, 1_100_001):
        x = x + 1
        if step % 100_000 == 0:
            marks.append(int(open("/proc/self/statm").read().split()[1]) >> 8)
    assert x[0].item() == 1_100_001
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_resident_memory_is_flat(name):
    megabytes = json.loads(run_python(f"{RESIDENT}{LOOPS[name]}\n    print(marks)").stdout)
    print(name, megabytes)
    assert max(megabytes) <= megabytes[0] * 1.05
