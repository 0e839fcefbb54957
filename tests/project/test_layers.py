"""Which folder of csrc may include which, and what only some of them may know."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT / "csrc").as_posix(): path.read_text()
    for path in (ROOT / "csrc").rglob("*.*")
}
MAY_INCLUDE = {
    "support": "",
    "pjrt": "support",
    "host": "support pjrt",
    "diagnostics": "support pjrt host",
    "ir": "support",
    "shapes": "support ir",
    "blocks": "support ir shapes",
    "lower": "support ir",
    "platform": "support pjrt host diagnostics ir lower",
    "programs": "support pjrt host diagnostics ir shapes blocks platform",
    "collectives": "support pjrt ir shapes programs",
    "runtime": "support pjrt host diagnostics ir shapes platform programs collectives",
    "torch": "support pjrt host ir platform collectives runtime",
}
TORCH = re.compile(r"#include <(ATen|c10|torch|pybind11)/")


def includes(text):
    return re.findall(r'#include "([^"]+)"', text)


def test_every_folder_has_its_rule():
    assert {name.split("/")[0] for name in SOURCES} == set(MAY_INCLUDE)


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_a_folder_includes_only_those_beneath_it(folder):
    allowed = {folder, *MAY_INCLUDE[folder].split()}
    assert allowed <= set(list(MAY_INCLUDE)[: list(MAY_INCLUDE).index(folder) + 1])
    for name, text in SOURCES.items():
        if name.startswith(f"{folder}/"):
            assert {each.split("/")[0] for each in includes(text)} <= allowed, name
            assert folder == "torch" or not TORCH.search(text), name


def test_lowerings_know_nothing_of_platforms_or_programs():
    for name, text in SOURCES.items():
        if name.startswith("torch/ops/"):
            outer = {each for each in includes(text) if not each.startswith(("torch/", "ir/"))}
            assert outer <= {"support/error.h", "runtime/cut.h"}, name


def test_only_the_platforms_ask_which_one_runs():
    # The bindings hand the CPU's kernels to the core, and the TPU's hosts to `doctor`.
    exempt = ("platform/", "host/settings", "torch/python/module.cc", "torch/python/distributed.cc")
    exempt += ("torch/device/lapack",)
    for name, text in SOURCES.items():
        if not name.startswith(exempt):
            assert not re.search(r'[!=]= "(tpu|cpu|cuda)"|platform::(Cpu|Tpu|Cuda)\b', text), name
            assert not re.search(r'#include "platform/(cpu|tpu|cuda)/', text), name
    for path in (ROOT / "src").rglob("*.py"):
        assert "_cli" in path.parts or not re.search(r"platform\(\) [!=]=", path.read_text()), path


def test_the_runtime_is_the_only_singleton_of_the_core():
    leaked = {name for name, text in SOURCES.items() if re.search(r"= \*new ", text)}
    # The others belong to the process: its loaded libraries, its chips, and two allocators.
    assert {
        name for name in leaked if not name.startswith(("torch/", "platform/cpu/kernels/"))
    } == {
        "runtime/runtime.cc",
        "pjrt/plugin.cc",
        "platform/tpu/chips.cc",
        "platform/cpu/block_cache.cc",
        "ir/node_memory.cc",
    }
