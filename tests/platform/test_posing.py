"""The rewrites for a TPU and for a GPU, run by the CPU plugin under their names."""

import pathlib
import shutil

import pytest
import ranks
from support import POSING_PLUGIN, QUICK_CODE, run_python

TESTS = pathlib.Path(__file__).parents[1]
SUITES = ["ops/test_conformance.py", "shapes/test_padding.py", "models/test_training.py"]
SLICE = [
    "one_rank_may_begin_alone",
    "both_send_and_then_receive",
    "batches_keep_to_the_devices",
    "a_batch_meets_a_lone_message",
    "a_planted_send_by_the_device_holds_up_later_work",
    "a_pipeline_keeps_to_the_devices",
    "a_message_that_never_comes_is_an_error",
]


def posing(name):
    return {"TORCH_TPU_PLATFORM": str(POSING_PLUGIN), "POSE_AS": name, "XLA_FLAGS": QUICK_CODE}


def run_tests(name, *arguments):
    script = """
        import sys, pytest, torch, torch_tpu

        torch_tpu._C.set_pallas_mode(0)  # The CPU plugin runs no Mosaic kernel.
        sys.exit(pytest.main(["-q", "--tb=short", "-m", "not slow", *sys.argv[1:]]))
    """
    return run_python(script, *arguments, check=False, **posing(name))


@pytest.mark.parametrize("name", ["tpu", "cuda"])
def test_ops_padding_and_small_models(name):
    child = run_tests(name, "-k", "not 50_steps and not settles", *(TESTS / x for x in SUITES))
    assert child.returncode == 0, child.stdout[-6000:]


def test_ranks_start_together_and_keep_their_messages_in_order(tmp_path):
    settings = posing("tpu") | {"POSE_FOLDER": str(tmp_path), "TORCH_TPU_CACHE_DIR": "off"}
    outcomes = ranks.launch(2, [f"slices.{name}" for name in SLICE], tmp_path, **settings)
    assert not any(outcomes.values()), "".join(filter(None, outcomes.values()))


def test_a_planted_lone_start_hangs_and_a_planted_rewrite_is_wrong(tmp_path):
    script = """
        import os, pathlib, threading, time, pytest, torch
        from support import compare

        folder = pathlib.Path(os.environ["POSE_FOLDER"])
        start = threading.Thread(target=lambda: torch.ones(1).to("tpu").cpu())
        start.start()
        while not (folder / "started-0").exists():
            time.sleep(0.05)
        start.join(0.5)
        assert start.is_alive()
        (folder / "started-1").touch()
        start.join()

        # Only a rewrite makes a sum of this product.
        x = torch.arange(16).view(4, 4)
        compare(lambda _, x: x @ x, x)
        os.environ["POSE_BREAK_SUMS"] = "1"
        compare(lambda _, x: x @ x, x.float())
        with pytest.raises(AssertionError):
            compare(lambda _, x: x @ x.T, x)
    """
    run_python(
        script,
        **posing("tpu"),
        POSE_FOLDER=tmp_path,
        WORLD_SIZE=2,
        PYTHONPATH=TESTS,
        TORCH_TPU_CACHE_DIR="off",
    )


def test_a_kernel_is_asked_for_the_chip_at_hand_and_its_loss_is_not_kept(tmp_path):
    exporter = tmp_path / "exporter"
    exporter.write_text(f'#!/bin/sh\necho "$3 $4" > {tmp_path}/asked\nexit 1\n')
    exporter.chmod(0o700)
    script = """
        import sys
        sys.executable = sys.argv[1]
        import torch

        x = torch.ones(1, 1, 2048, 128).to("tpu")
        assert torch.nn.functional.scaled_dot_product_attention(x, x, x).cpu().allclose(x.cpu())
        print("flash", torch.tpu.get_device_name())
    """
    cache = tmp_path / "cache"
    child = run_python(script, exporter, **posing("tpu"), TORCH_TPU_CACHE_DIR=cache)
    assert (tmp_path / "asked").read_text() == child.stdout
    assert "could not export the flash attention kernel" in child.stderr
    assert not list(cache.glob("*.tpuprogram"))


def test_the_gpus_libraries_are_loaded_from_their_wheels(tmp_path):
    script = """
        import pathlib, torch

        assert torch.ones(1, device="tpu").item() == 1
        assert "libcudnn.so.9" in pathlib.Path("/proc/self/maps").read_text()
    """
    for name in ("jax_plugins/xla_cuda13/xla_cuda_plugin.so", "nvidia/cudnn/lib/libcudnn.so.9"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(POSING_PLUGIN, tmp_path / name)
    run_python(script, TORCH_TPU_PLATFORM="cuda", POSE_AS="cuda", PYTHONPATH=tmp_path)
