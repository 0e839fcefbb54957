"""Shows that two builds give every platform the same programs, in the same order.

Each build runs the cases of `cases.py` on tests/native/recording_plugin.cc, which poses as a
platform and logs each program's text and options, and each launch's buffers, donations and scalars.
"""

import concurrent.futures
import difflib
import pathlib
import re
import subprocess
import sys

from ranks import free_port, loopback_environment
from support import BUILD

# The platform that the plugin poses as, and the settings of each.
PLATFORMS = {
    "cpu": {"REPLAY_PLATFORM": "cpu"},
    "cpu-without-kernels": {"REPLAY_PLATFORM": "cpu", "TORCH_TPU_CPU_KERNELS": "0"},
    "tpu": {"REPLAY_PLATFORM": "tpu"},
    "cuda": {"REPLAY_PLATFORM": "cuda"},
}
RANKS = 2


def record_platform(folder, platform, only, package):
    environment = loopback_environment(
        **PLATFORMS[platform],
        TORCH_TPU_PLATFORM=str(BUILD / "librecording_plugin.so"),
        TORCH_TPU_CACHE_DIR="off",
        TORCH_TPU_FALLBACK="warn",
        TORCHINDUCTOR_FORCE_DISABLE_CACHES="1",
        TPU_SKIP_MDS_QUERY="1",
        OMP_NUM_THREADS="1",
        PYTHONHASHSEED="0",
    )
    worker = [pathlib.Path(__file__).with_name("worker.py"), folder / platform, only, package or ""]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launchers = [[]]
    if re.search(only, "ranks"):
        launchers.append(["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", *address])
    for launcher in launchers:
        run = subprocess.run(
            [sys.executable, *launcher, *worker], env=environment, capture_output=True, text=True
        )
        if run.returncode != 0:
            raise RuntimeError(f"recording for {platform} failed:\n{run.stderr[-4000:]}")


def record(folder, only="", package=None, jobs=1, platforms=PLATFORMS):
    """Logs the cases whose names match `only`. `package` is a folder with another `torch_tpu`."""
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda name: record_platform(folder, name, only, package), platforms))


def lines_of(log):
    text = log.read_text() if log.exists() else ""
    # These are hashes of where JAX and the kernel's source are installed.
    text = re.sub(r"foreign_\d+", "foreign", text)
    return re.sub(r"\\22body\\22: \\22[^\\]*", "kernel", text).splitlines(keepends=True)


def differences(before, after):
    """For each log, its diff; which is empty if the two builds agree."""
    names = {log.relative_to(each) for each in (before, after) for log in each.rglob("*.log")}
    diffs = {}
    for name in sorted(names):
        old, new = lines_of(before / name), lines_of(after / name)
        lines = [] if old == new else difflib.unified_diff(old, new, f"a/{name}", f"b/{name}")
        diffs[str(name)] = "".join(lines)
    return diffs
