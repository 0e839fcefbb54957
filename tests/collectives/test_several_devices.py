"""One process with several devices, which the CPU platform poses as."""

import pytest
from ranks import loopback_environment
from support import run_python

# With a thread for each rank, collectives take the path of a TPU: StableHLO, compiled for the
# devices of the group, and launched by each rank on its own.
THREADS = """
import concurrent.futures, datetime, sys, types, torch, tpu_text, torch.distributed as dist
from ranks import exchanges
from torch_tpu._distributed import create_backend

size, store = torch.tpu.device_count(), dist.HashStore()
timeout = datetime.timedelta(minutes=3)

def rank(number):
    # Devices and ranks need not be numbered alike.
    device = f"tpu:{(number + 1) % size}"
    options = types.SimpleNamespace(
        store=store, group_id="0", group_rank=number, group_size=size, timeout=timeout,
        global_ranks_in_group=[],
    )
    group = dist.ProcessGroup(store, number, size)
    kinds = dist.ProcessGroup.BackendType
    group._register_backend(torch.device("tpu"), kinds.CUSTOM, create_backend(options))
    gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), number, size, timeout)
    group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    exchanges.compare_with_gloo(group, device, group, [getattr(torch, x) for x in sys.argv[1:]])

with tpu_text.checking(), concurrent.futures.ThreadPoolExecutor(size) as threads:
    list(threads.map(rank, range(size)))
print(torch.tpu.metrics()["collectives"] > 0)
"""


def run(script, *arguments, devices, verify=False):
    settings = loopback_environment(TORCH_TPU_PLATFORM="cpu", TORCH_TPU_CPU_DEVICES=devices)
    if verify and settings["CHECK_WITH_LIBTPU"]:
        settings["TORCH_TPU_VERIFY"] = "v6e-8"
    return run_python(script, *arguments, **settings).stdout


def test_stablehlo_collectives_match_gloo_and_compile_for_a_tpu():
    assert run(THREADS, "int64", devices=2, verify=True) == "True\n"


@pytest.mark.parametrize("devices", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_stablehlo_collectives_on_more_devices(devices):
    # Gloo moves no complex numbers to compare with; `beyond_gloo` sums some.
    dtypes = ["bfloat16"] if devices == 4 else ["bool", "float64", "uint8"]
    assert run(THREADS, *dtypes, devices=devices, verify=devices == 8) == "True\n"


@pytest.mark.slow
def test_device_map_auto_spreads_a_model_over_the_devices(tmp_path):
    script = """
    import sys, tiny_models, torch
    model, prompt = tiny_models.llama().eval(), tiny_models.tokens(1, 5)
    model.config.num_hidden_layers = 6
    model = type(model)(model.config).eval()
    model.save_pretrained(sys.argv[1])
    spread = type(model).from_pretrained(sys.argv[1], device_map="auto")
    print(sorted({str(x.device) for x in spread.parameters()}))
    actual = spread.generate(prompt.to(spread.device), max_new_tokens=3)
    print(torch.equal(actual.cpu(), model.generate(prompt, max_new_tokens=3)))
    """
    assert run(script, tmp_path, devices=2) == "['tpu:0', 'tpu:1']\nTrue\n"


def test_data_parallel_trains_as_one_device_does():
    script = """
    import copy, warnings, torch, torch.nn.functional as F
    from torch import nn
    warnings.simplefilter("error")
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 3))
    wrapped = nn.DataParallel(copy.deepcopy(model)).to("tpu")
    tokens, labels, skipped = torch.arange(5), torch.tensor([0, 1, 2, 0, 1]), []
    for each, device in ((model, "cpu"), (wrapped, "tpu")):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9)
        for shift in (0, 5, 1):
            try:
                optimizer.zero_grad()
                loss = F.cross_entropy(each(tokens.to(device) + shift), labels.to(device))
                loss.backward()
                optimizer.step()
                loss.item()
            except IndexError:
                skipped.append(shift)
    torch.testing.assert_close(wrapped.module.state_dict(), model.state_dict(), check_device=False)
    with torch.no_grad(), torch.autocast("tpu"):
        print(skipped, wrapped(tokens).dtype, torch.tpu.max_memory_allocated(1) > 0)
    """
    assert run(script, devices=2) == "[5, 5] torch.bfloat16 True\n"
