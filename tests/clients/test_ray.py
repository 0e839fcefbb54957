"""Ray Train, on a host that poses as one of a TPU slice and has no network but loopback."""

import pathlib
import subprocess
import tempfile
import textwrap

import pytest
from ranks import loopback_environment
from support import BUILD

SCRIPT = """
    import sys
    import ray, ray.train.torch, torch

    def fit(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return next(model.parameters()).cpu()

    def build():
        torch.manual_seed(0)
        return torch.nn.Linear(4, 2), torch.randn(8, 4)

    def work():
        model, x = build()
        loader = torch.utils.data.DataLoader(x, batch_size=4)
        [own] = ray.train.torch.prepare_data_loader(loader)
        weight = fit(ray.train.torch.prepare_model(model), own)
        assert own.is_tpu and torch.distributed.get_backend() == "tpu_dist"
        torch.testing.assert_close(weight, fit(*build()))
        open(f"{FOLDER}/done-{torch.distributed.get_rank()}", "w").close()

    FOLDER = sys.argv[1]
    ray.init(num_cpus=4, resources={"TPU": 4}, include_dashboard=False, _temp_dir=sys.argv[2],
             object_store_memory=100 << 20)
    ray.train.torch.TorchTrainer(
        work,
        scaling_config=ray.train.ScalingConfig(
            num_workers=2, use_tpu=True, topology="2x2", accelerator_type="TPU-V6E",
            resources_per_worker={"TPU": 2},
        ),
        run_config=ray.train.RunConfig(storage_path=FOLDER),
    ).fit()
"""


@pytest.mark.slow
def test_two_workers_train_as_one_process(tmp_path, quick_children):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    # Without this file Ray asks the clouds' metadata servers, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = loopback_environment(
        HOME=str(tmp_path),
        RAY_USAGE_STATS_ENABLED="0",
        # With this off it takes 127.0.0.1, and does not probe for its own address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Each of these spares a question to Google's metadata server.
        TPU_ACCELERATOR_TYPE="v6e-4",
        TPU_NAME="posed",
        TPU_TOPOLOGY="2x2",
        TPU_WORKER_ID="0",
        OTHER_HOSTS=str(tmp_path / "other-hosts"),
    )
    environment["PYTHONPATH"] = str(pathlib.Path(__file__).parents[1] / "serving" / "site")
    isolated = [
        "unshare",
        "--map-root-user",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
    ]
    command = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", BUILD / "ray/bin/python"]
    # The paths of its sockets must be short.
    with tempfile.TemporaryDirectory() as sockets:
        run = subprocess.run(
            [*isolated, *command, tmp_path / "train.py", tmp_path, sockets],
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
    assert run.returncode == 0, run.stderr[-6000:]
    assert len(list(tmp_path.glob("done-*"))) == 2
    assert not (tmp_path / "other-hosts").exists(), (tmp_path / "other-hosts").read_text()
