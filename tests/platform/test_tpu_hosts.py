"""What libtpu would be told on TPU hosts, from made-up sysfs trees. Nothing here loads it."""

import os
import subprocess
import sys

import pytest

from torch_tpu import _C

DEVICE_IDS = {"v4": "0x005e", "v5p": "0x0062", "v5e": "0x0063", "v6e": "0x006f", "v7": "0x0076"}
DEVICE_IDS |= {"v8t": "0x007c", "v8i": "0x0083"}


AFTER_JAX = "--own=1 --xla_tpu_use_enhanced_launch_barrier=true"


def add_device(folder, address, vendor, device):
    entry = folder / address
    entry.mkdir(parents=True)
    (entry / "vendor").write_text(vendor + "\n")
    (entry / "device").write_text(device + "\n")
    return entry


@pytest.fixture
def host(tmp_path):
    def make(generation, devices):
        folder = tmp_path / generation
        # One of Google's network cards, and another vendor's device with a chip's number.
        add_device(folder, "0000:00:01.0", "0x1ae0", "0x0042")
        add_device(folder, "0000:00:02.0", "0x10de", DEVICE_IDS[generation])
        for i in range(devices):
            slot, function = divmod(i, 2) if generation == "v7" else (i, 0)
            address = f"0000:00:{slot + 4:02x}.{function}"
            entry = add_device(folder, address, "0x1ae0", DEVICE_IDS[generation])
            if generation == "v4":
                (entry / "accel" / f"accel{i}").mkdir(parents=True)
            else:
                (entry / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{i + 10}")
        return str(folder)

    return make


def variables(folder, rank, local_size, hosts=1, told=(), **more):
    torchrun = {
        "RANK": rank,
        "LOCAL_RANK": rank % local_size,
        "LOCAL_WORLD_SIZE": local_size,
        "WORLD_SIZE": local_size * hosts,
    }
    given = {name: str(value) for name, value in (torchrun | more).items()}
    return _C.libtpu_variables(folder, given, list(told))


def test_the_chips_that_have_nodes_are_found_in_order(host, tmp_path):
    (tmp_path / "dev/vfio").mkdir(parents=True)
    for node in ("accel0", "accel1", "vfio/11", "vfio/13"):
        (tmp_path / "dev" / node).touch()
    found = [_C.find_chips(folder, str(tmp_path)) for folder in (host("v4", 2), host("v6e", 4))]
    assert found[0] == [("v4", "/dev/accel0"), ("v4", "/dev/accel1")]
    assert found[1] == [("v6e", "/dev/vfio/11"), ("v6e", "/dev/vfio/13")]
    assert _C.find_chips(str(tmp_path / "missing")) == []


def test_a_rank_gets_one_chip_and_the_addresses_of_all(host):
    assert variables(host("v5p", 4), 2, 4, LIBTPU_INIT_ARGS=AFTER_JAX) == {
        "TPU_VISIBLE_CHIPS": "2",
        "TPU_VISIBLE_DEVICES": "2",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,1",
        "TPU_HOST_BOUNDS": "2,2,1",
        "CLOUD_TPU_TASK_ID": "2",
        "TPU_PROCESS_PORT": "8478",
        "TPU_PROCESS_ADDRESSES": "localhost:8476,localhost:8477,localhost:8478,localhost:8479",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "SKIP_MEGASCALE_PJRT_CLIENT": "true",
        "LIBTPU_INIT_ARGS": "--slicebuilder_use_insecure_grpc=true "
        f"--undefok=slicebuilder_use_insecure_grpc {AFTER_JAX} "
        "--xla_tpu_use_enhanced_launch_barrier=false",
    }


@pytest.mark.parametrize(
    ("generation", "devices", "hosts", "bounds"),
    [
        ("v4", 4, 1, "2,2,1"),
        ("v4", 4, 2, "2,2,2"),
        ("v5p", 4, 4, "2,2,4"),
        ("v5p", 4, 16, "4,4,4"),
        ("v5e", 4, 1, "2,2,1"),
        ("v5e", 8, 1, "2,4,1"),
        ("v8t", 4, 1, "2,2,1"),
        ("v8i", 4, 1, "2,2,1"),
        ("v5e", 4, 4, "4,4,1"),
        ("v6e", 8, 1, "2,4,1"),
        ("v6e", 4, 8, "4,8,1"),
        ("v7", 8, 1, "2,2,1,2"),
        ("v7", 8, 2, "2,2,2,2"),
    ],
)
def test_the_usual_slices(host, generation, devices, hosts, bounds):
    names = ",".join(f"worker{i}" for i in range(hosts))
    found = variables(host(generation, devices), 1, devices, hosts, TPU_WORKER_HOSTNAMES=names)
    assert found["TPU_PROCESS_BOUNDS"] == bounds
    assert found["TPU_CHIPS_PER_PROCESS_BOUNDS"] == ("1,1,1,1" if generation == "v7" else "1,1,1")


def test_the_hosts_own_description_comes_first(host):
    folder = host("v4", 4)
    described = {
        "TPU_WORKER_HOSTNAMES": "a, b, c",
        "TPU_WORKER_ID": 2,
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
        "TPU_HOST_BOUNDS": "1,1,3",
    }
    found = variables(folder, 5, 4, 3, **described)
    assert (found["TPU_PROCESS_BOUNDS"], found["CLOUD_TPU_TASK_ID"]) == ("2,2,3", "9")
    assert found["TPU_PROCESS_ADDRESSES"].split(",")[3:5] == ["a:8479", "b:8476"]
    found = variables(folder, 5, 4, 3, **described, TORCH_TPU_TOPOLOGY="2X6")
    assert found["TPU_PROCESS_BOUNDS"] == "2,6,1"
    # A job on one host of the slice.
    assert variables(folder, 1, 4, **described)["TPU_PROCESS_BOUNDS"] == "2,2,1"


def test_ranks_learn_the_hosts_from_one_another(host):
    folder = host("v6e", 4)
    found = variables(folder, 6, 4, 2, told=["a"] * 4 + ["b"] * 4)
    assert (found["TPU_VISIBLE_CHIPS"], found["CLOUD_TPU_TASK_ID"]) == ("2", "6")
    assert found["TPU_PROCESS_ADDRESSES"].endswith("a:8479,b:8476,b:8477,b:8478,b:8479")
    with pytest.raises(RuntimeError, match="init_process_group before the first tensor"):
        variables(folder, 6, 4, 2)


def test_googles_settings_choose_the_addresses(host):
    folder = host("v6e", 4)
    assert variables(folder, 1, 2, TORCH_TPU_BASE_PORT=9000)["TPU_PROCESS_PORT"] == "9001"
    given = variables(folder, 3, 2, hosts=2, TORCH_TPU_SLICEBUILDER_ADDRESSES="a:1, a:2,b:3,b:7")
    assert (given["TPU_PROCESS_ADDRESSES"], given["TPU_PROCESS_PORT"]) == ("a:1,a:2,b:3,b:7", "7")


def test_a_job_on_some_of_the_chips(host):
    folder = host("v6e", 8)
    found = variables(folder, 1, 4, TPU_VISIBLE_CHIPS="4,5,6,7")
    assert (found["TPU_VISIBLE_CHIPS"], found["TPU_PROCESS_PORT"]) == ("5", "8481")
    assert variables(folder, 3, 4, TPU_VISIBLE_DEVICES="6")["TPU_VISIBLE_CHIPS"] == "6"
    assert variables(folder, 0, 1) == {}


def test_two_lone_processes_share_a_host(host):
    folder = host("v6e", 4)
    one = variables(folder, 0, 1, TPU_VISIBLE_CHIPS="0", TPU_VISIBLE_DEVICES="3")
    two = variables(folder, 0, 1, TPU_VISIBLE_DEVICES="2,3")
    assert [x["TPU_VISIBLE_CHIPS"] for x in (one, two)] == ["0", "2,3"]
    assert [x["TPU_CHIPS_PER_PROCESS_BOUNDS"] for x in (one, two)] == ["1,1,1", "1,2,1"]
    assert one["TPU_PROCESS_PORT"] != two["TPU_PROCESS_PORT"]
    assert one["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1"


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (8, {}, "runs 8 ranks, but has 4 TPU devices"),
        (3, {}, "no usual slice of v6e chips has 3 devices"),
        (4, {"TORCH_TPU_TOPOLOGY": "2x4"}, "describes 8 devices, but the job has 4 ranks"),
        (4, {"TORCH_TPU_TOPOLOGY": "large"}, 'TORCH_TPU_TOPOLOGY is "large"'),
        (2, {"TPU_VISIBLE_CHIPS": "3,4"}, "names chip 4, but this host has 4"),
        (2, {"TORCH_TPU_BASE_PORT": "http"}, 'TORCH_TPU_BASE_PORT is "http"'),
        (2, {"TORCH_TPU_SLICEBUILDER_ADDRESSES": "a:1"}, "a host:port for each of the 2 ranks"),
    ],
)
def test_a_job_that_cannot_work_says_why(host, ranks, settings, message):
    with pytest.raises(RuntimeError, match=message):
        variables(host("v6e", 4), 0, ranks, **settings)


def test_a_held_chip_names_its_process(host, tmp_path):
    folder, processes = host("v6e", 4), tmp_path / "proc"

    def holding(process, node):
        (processes / str(process) / "fd").mkdir(parents=True)
        (processes / str(process) / "fd" / "7").symlink_to(node)
        (processes / str(process) / "cmdline").write_bytes(b"python\0train.py\0")

    holding(os.getpid(), "/dev/vfio/10")
    holding(os.getpid() + 1, "/dev/vfio/vfio")
    _C.require_free(folder, str(processes))
    holding(os.getpid() + 2, "/dev/vfio/12")
    message = rf"/dev/vfio/12 is held by process {os.getpid() + 2} \(python train.py\)"
    with pytest.raises(RuntimeError, match=message):
        _C.require_free(folder, str(processes))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_doctor(platform):
    environment = {**os.environ, "TORCH_TPU_PLATFORM": platform, "TORCH_TPU_VERIFY": ""}
    doctor = subprocess.run(
        [sys.executable, "-m", "torch_tpu", "doctor"],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    report = dict(line.split(maxsplit=1) for line in doctor.stdout.splitlines())
    assert report["cache"] == "off"
    assert doctor.returncode == (0 if platform == "cpu" else 1)
    if platform == "cpu":
        assert all(report[name].startswith("ok") for name in ("ops", "donation", "collective"))
    else:
        assert report["runtime"].startswith('FAILED: TORCH_TPU_PLATFORM is "gpu"')
