"""The patches of torch that no test of a whole feature pins."""

import sys

import pytest
import torch
import torch.distributed as dist
from support import counting


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Each process group wraps the hook in one that names the rank.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    yield lambda backend: dist.init_process_group(
        backend, store=dist.HashStore(), rank=0, world_size=1
    )
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", [None, "tpu", "tpu_dist"])
def test_our_groups_serve_cpu_tensors_too(backend, group_of_one):
    group_of_one(backend)
    gathered = torch.zeros(2)
    dist.all_gather([gathered], torch.ones(2))
    assert gathered.tolist() == [1, 1]
    assert dist.get_backend_config() == "cpu:gloo,tpu:tpu_dist"


def test_a_group_named_by_device_has_a_default_backend(group_of_one):
    group_of_one("cpu:gloo")
    assert dist.group.WORLD.name() == "gloo"


def test_a_chunked_loss_takes_the_cpus_precision():
    def chosen(device):
        options = torch.nn.LinearCrossEntropyOptions()
        return options._adjust(64, 8, 16, torch.bfloat16, device=torch.device(device))

    assert chosen("tpu") == chosen("cpu") != chosen("meta")


@pytest.mark.parametrize("shape", [(), (128,), (40, 50), (3, 700, 500), (7, 8, 9000)])
def test_printing_reads_once_and_shows_what_the_cpu_does(shape):
    for x in (torch.randn(shape), torch.randn(shape, dtype=torch.complex64).conj()):
        moved = x.to("tpu")
        with counting() as grown:
            text = repr(moved)
        assert "".join(text.split()).replace(",device='tpu:0'", "") == "".join(repr(x).split())
        assert grown["bytes_to_host"] <= min(x.nbytes, 1 << 20)
        assert grown["executions"] <= (x.nbytes > 1 << 20) + x.is_complex()
