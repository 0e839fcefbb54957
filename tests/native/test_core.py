import os
import pathlib
import subprocess

import pytest
from support import BUILD

FILES = sorted(pathlib.Path(__file__).parent.glob("*_test.cc"))


@pytest.mark.parametrize("subsystem", [file.name.removesuffix("_test.cc") for file in FILES])
def test_the_core_by_itself(subsystem, tmp_path):
    settings = os.environ | {"TORCH_TPU_VERIFY": "off", "TORCH_TPU_PLATFORM": "cpu"}
    command = [BUILD / "core_test", tmp_path, subsystem]
    subprocess.run(command, env=settings, check=True, timeout=600)
