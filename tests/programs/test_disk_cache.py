"""The compilation cache on disk, across processes."""

import json
import shutil

import pytest
from support import run_python

SCRIPT = """
import json, sys, torch
for size in map(int, sys.argv[1:]):
    assert (torch.ones(size).to("tpu") * 2).sum().item() == 2 * size
print(json.dumps(torch.tpu.metrics()))
"""


def run(directory, *sizes, **settings):
    child = run_python(SCRIPT, *sizes, TORCH_TPU_CACHE_DIR=directory, **settings)
    metrics = json.loads(child.stdout)
    return (metrics["compilations"], metrics["cache_hits_disk"]), child.stderr


@pytest.fixture(scope="module")
def first_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first") / "cache"
    assert run(directory, 5, 6) == ((2, 0), "")
    assert directory.stat().st_mode & 0o777 == 0o700
    return directory


@pytest.fixture
def cache(first_cache, tmp_path):
    """Holds an exact program for size 5, and a padded one."""
    return shutil.copytree(first_cache, tmp_path / "cache")


def test_a_second_process_compiles_nothing_even_for_a_new_size(cache):
    assert run(cache, 77, 5) == ((0, 1), "")


def test_damaged_entries_are_compiled_again(cache):
    for number, entry in enumerate(sorted(cache.iterdir())):
        whole = entry.read_bytes()
        damaged = [whole[:-9], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], b""]
        entry.write_bytes(damaged[number])
    assert run(cache, 5, 6) == ((2, 0), "")


def test_entries_made_with_other_options_are_not_used(cache):
    assert run(cache, 5, XLA_FLAGS="--xla_llvm_disable_expensive_passes=true") == ((1, 0), "")


def test_entries_made_for_another_topology_are_not_used(cache):
    assert run(cache, 5, TPU_PROCESS_BOUNDS="2,4,1") == ((1, 0), "")


def test_a_directory_that_others_can_write_is_refused(cache):
    cache.chmod(0o777)
    counts, warning = run(cache, 5)
    assert counts == (1, 0) and "can be written by others" in warning


def test_a_directory_that_cannot_be_made_only_warns(tmp_path):
    (tmp_path / "file").touch()
    counts, warning = run(tmp_path / "file" / "cache", 5)
    assert counts == (1, 0) and "TORCH_TPU_CACHE_DIR" in warning


def test_the_size_limit_holds_and_spares_the_users_files(cache):
    (cache / "notes.txt").write_text("x" * 100_000)
    limit = sum(entry.stat().st_size for entry in cache.glob("*.tpuprogram"))
    run(cache, 200, 300, 400, TORCH_TPU_CACHE_SIZE=limit, TORCH_TPU_PADDING=0)
    assert 0 < sum(entry.stat().st_size for entry in cache.glob("*.tpuprogram")) <= limit
    assert (cache / "notes.txt").exists()


def test_the_default_is_under_xdg_cache_home_and_off_keeps_nothing(tmp_path):
    run("Off", 5, XDG_CACHE_HOME=tmp_path)
    assert not list(tmp_path.iterdir())
    run(None, 5, XDG_CACHE_HOME=tmp_path)
    assert list((tmp_path / "torch_tpu").iterdir())


def test_programs_from_disk_are_verified_too(cache, libtpu):
    child = run_python(SCRIPT, 5, TORCH_TPU_CACHE_DIR=cache, TORCH_TPU_VERIFY="V5E-4")
    metrics = json.loads(child.stdout)
    assert (metrics["compilations"], metrics["programs_verified"]) == (0, 1)
