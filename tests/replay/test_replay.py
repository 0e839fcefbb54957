import pathlib
import shutil

import pytest

import torch_tpu
from replay import differences, record

ONLY = {"only": "smoke", "platforms": ["tpu"]}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    record(folder, **ONLY)
    return folder


def replay_a_copy(folder, edit=lambda library: library):
    """Records with a copy of the installed package, whose core library is edited."""
    package = folder / "package" / "torch_tpu"
    for part in torch_tpu.__path__:
        shutil.copytree(part, package, dirs_exist_ok=True)
    core = pathlib.Path(package, "libtorch_tpu_core.so")
    core.write_bytes(edit(core.read_bytes()))
    record(folder / "logs", package=str(package.parent), **ONLY)
    return folder / "logs"


def test_a_build_agrees_with_itself(logs, tmp_path):
    assert differences(logs, replay_a_copy(tmp_path)) == {"tpu/smoke-training.log": ""}
    text = (logs / "tpu/smoke-training.log").read_text()
    for part in ("xla_allow_excess_precision", "tf.aliasing_output", "launch 1 on", "finished"):
        assert part in text


def test_a_planted_change_is_caught(logs, tmp_path):
    def plant(library):
        return library.replace(b"stablehlo.maximum", b"stablehlo.minimum")

    (diff,) = differences(logs, replay_a_copy(tmp_path, plant)).values()
    changed = [line for line in diff.splitlines()[2:] if line[0] in "+-"]
    assert changed
    assert all(("maximum" if line[0] == "-" else "minimum") in line for line in changed)
