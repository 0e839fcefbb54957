"""usage: worker.py FOLDER PATTERN PACKAGE. Logs the cases that match, a file for each."""

import ctypes
import gc
import os
import pathlib
import re
import sys
import warnings

folder, pattern, package = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3]
if package:
    # An editable install is found before anything on the path.
    sys.meta_path[:] = [each for each in sys.meta_path if "ScikitBuild" not in type(each).__name__]
    sys.path.insert(0, package)

import torch  # noqa: E402
from support import forget_programs  # noqa: E402

from replay import cases  # noqa: E402

assert sys.modules["torch_tpu"].__file__.startswith(package)
if not package:
    sys.modules["torch_tpu._C"].verify_passes()
warnings.simplefilter("ignore")
plugin = ctypes.CDLL(os.environ["TORCH_TPU_PLATFORM"])
folder.mkdir(parents=True, exist_ok=True)
# What is still referenced decides a program's outputs, so garbage goes only between the cases.
gc.disable()
for name, case in cases.matching(pattern):
    log = folder / f"{re.sub(r'[^-.A-Za-z0-9_]', '_', name)}.log"
    torch.manual_seed(0)
    forget_programs()
    plugin.replay_log_to(bytes(log))
    outcome = "finished"
    try:
        kept = case()
        torch.tpu.synchronize()
    except Exception as error:
        # Results are zeros, which some ops cannot go on from.
        outcome = f"raised {type(error).__name__}"
    plugin.replay_log_to(None)
    with log.open("a") as file:
        print(outcome, file=file)
    kept = None
    gc.collect()
    gc.freeze()
    torch.tpu.synchronize()
