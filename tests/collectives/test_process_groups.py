"""Real processes under plain torchrun, on loopback. tests/ranks holds what they check."""

import subprocess
import sys
import textwrap

import pytest
from ranks import free_port, job_tests, loopback_environment
from support import BUILD

pytestmark = pytest.mark.usefixtures("quick_children")

COLLECTIVES = [
    f"collectives.{name}"
    for name in (
        "every_index_is_the_ranks_own_device",
        "match_gloo",
        "objects_barriers_and_subgroups",
        "views_and_batches_of_messages",
        "uneven_parts_stop_compiling",
        "functional_eager_and_compiled",
        "the_rest_compiled",
        "ranks_may_cut_differently",
        "spmd_safe_fuses",
        "spmd_safe_allows_offsets_and_roots",
        "mismatches_are_errors",
        "a_bad_index_leaves_no_rank_waiting",
    )
]
TRAINING = [
    f"training.{name}"
    for name in (
        "ddp",
        "ddp_compiled",
        "ddp_with_unused_parameters_and_batch_norm",
        "fsdp",
        "tensor_parallel",
        "tensor_parallel_compiled",
        "fused_steps",
        "deep_fused_layers",
        "captured_steps",
        "checkpoints",
    )
]
LIBRARIES = [
    f"libraries.{name}"
    for name in (
        "transformers_tensor_parallel",
        "transformers_expert_parallel",
        "diffusers_tensor_parallel",
        "accelerate_trains_one_model",
        "trainer_trains_one_model",
    )
]
FUSION = [
    f"fusion.{name}"
    for name in (
        "compiled_graphs_fuse",
        "a_rank_may_go_its_own_way",
        "subgroups_fuse_alone",
        "exchanged_sizes_are_padded",
        "lengths_that_change_settle",
    )
]
PARALLELISM = [
    f"parallelism.{name}" for name in ("attention_on_dtensors", "context_parallel", "pipeline")
]
MESHES = [f"meshes.{name}" for name in ("along_a_dimension", "ragged_rows", "kernels_on_a_mesh")]
EVERYTHING = [*COLLECTIVES, *MESHES, *FUSION, *TRAINING, *PARALLELISM, *LIBRARIES]

test_two_ranks = job_tests(2, EVERYTHING)
test_four_ranks = job_tests(4, ["training.mesh_of_both"])
test_all_on_four_ranks = job_tests(
    4,
    [
        *EVERYTHING,
        "fusion.a_language_model_settles",
        "parallelism.hybrid_sharding",
        "parallelism.fsdp_with_experts",
        "libraries.trainer_with_fsdp",
        "libraries.lightning_with_ddp",
        "libraries.expert_parallel_training",
        "libraries.expert_parallel_with_the_kernel",
    ],
    slow=True,
)
test_offers_with_an_interconnect = job_tests(
    4,
    ["fusion.posts_keep_their_order"],
    slow=True,
    TORCH_TPU_PLATFORM=str(BUILD / "librecording_plugin.so"),
    REPLAY_PLATFORM="tpu",
    TORCH_TPU_CACHE_DIR="off",
)
test_eight_ranks = job_tests(
    8, [f"training.{name}" for name in ("ddp", "fsdp", "tensor_parallel", "fused_steps")], slow=True
)


def run_script(tmp_path, script):
    path = tmp_path / "script.py"
    path.write_text(textwrap.dedent(script))
    child = subprocess.run(
        [sys.executable, path, str(free_port())],
        env=loopback_environment(),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert child.returncode == 0, child.stderr
    return sorted(child.stdout.splitlines())


@pytest.mark.parametrize("region", ["contextlib.nullcontext", "torch.tpu.distributed.spmd_safe"])
def test_spawned_ranks_work_and_survive_a_death(tmp_path, region):
    script = f"""
    import contextlib, datetime, os, sys, torch, torch.distributed as dist

    def main(rank, port):
        address, timeout = f"tcp://127.0.0.1:{{port}}", datetime.timedelta(seconds=60)
        dist.init_process_group("tpu_dist", address, timeout, world_size=2, rank=rank)
        torch.tpu.set_device(rank)
        x = torch.full((2,), rank + 1.0, device=f"tpu:{{rank}}")
        dist.all_reduce(x)
        os.write(1, f"{{x.tolist()}}\\n".encode())
        if rank == 1:
            os._exit(0)
        try:
            with {region}():
                dist.all_reduce(x)
        except RuntimeError:
            print("an error, and then", torch.ones(1, device="tpu").add(1).item())

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method="spawn")
    """
    assert run_script(tmp_path, script) == ["[3.0, 3.0]", "[3.0, 3.0]", "an error, and then 2.0"]


def test_a_notebook_launches_ranks_by_forking(tmp_path):
    script = """
    import os, sys, torch
    from accelerate import Accelerator, notebook_launcher

    def main():
        accelerator = Accelerator()
        own = torch.tensor([accelerator.process_index + 1], device=accelerator.device)
        os.write(1, f"{accelerator.device} {accelerator.reduce(own).item()}\\n".encode())

    assert torch.tpu.device_count() == 1
    notebook_launcher(main, num_processes=2, use_port=sys.argv[1])
    """
    assert run_script(tmp_path, script)[-2:] == ["tpu:0 3", "tpu:1 3"]
