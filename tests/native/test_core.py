import os import pathlib import subprocess

    import pytest from support import BUILD

    SUBSYSTEMS = sorted(each.name[ : - len("_test.cc")] for each in pathlib.Path(__file__).parent.glob("*_test.cc"))

                                                                                    @pytest.mark.parametrize("subsystem", SUBSYSTEMS) def test_the_core_by_itself(subsystem, tmp_path) : settings = os.environ | {"TORCH_TPU_VERIFY" : "off", "TORCH_TPU_PLATFORM" : "cpu" } subprocess.run([BUILD / "core_test", tmp_path, subsystem], env = settings, check = True, timeout = 600)
