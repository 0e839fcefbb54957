"""The table of patches, and the mechanism that applies it."""

import importlib
import importlib.metadata
import importlib.util
import json
import pathlib
import re
import sys
import types
import warnings

import pytest
from packaging.version import Version
from support import run_python

from torch_tpu import _patches
from torch_tpu._patches.table import PATCHES, Patch

TESTS = pathlib.Path(__file__).parents[1]


def version_of(library):
    return Version(Version(importlib.metadata.version(library)).base_version)


CURRENT = [
    x for x in PATCHES if not x.is_retired or version_of(x.library) <= Version(x.versions[1])
]
each_row = pytest.mark.parametrize("patch", CURRENT, ids=lambda patch: patch.module)
# Only the environments of `make test-newest` have torchvision.
INSTALLED = [
    x for x in CURRENT if x.library != "torchvision" or importlib.util.find_spec(x.library)
]


@pytest.mark.parametrize("patch", INSTALLED, ids=lambda patch: patch.module)
def test_a_row_is_for_the_installed_version_and_names_a_test(patch):
    oldest, newest = map(Version, patch.versions)
    assert oldest <= version_of(patch.library) <= newest
    file, name = patch.test.split("::")
    assert re.search(rf"^(def )?{name}\b", (TESTS / file).read_text(), re.MULTILINE)


def test_every_row_applies_once_and_no_sooner_than_needed():
    script = """
        import importlib, json, sys, warnings
        warnings.filterwarnings("error", "torch_tpu could not")
        applied = []

        def note(frame, event, argument):
            if event == "call" and frame.f_back and frame.f_back.f_code.co_name == "apply":
                package, _, name = frame.f_globals["__name__"].partition("._patches.")
                if package == "torch_tpu" and name:
                    applied.append(f"{name}:{frame.f_code.co_name}")

        sys.settrace(note)
        import torch
        assert not [name for name in sys.modules if "_patches.libraries" in name]
        import torch.tpu.pallas, torch_tpu._internal.pallas
        for module in sys.argv[1:]:
            importlib.import_module(module)
        print(json.dumps(applied))
    """
    applied = json.loads(run_python(script, *(patch.module for patch in INSTALLED)).stdout)
    assert sorted(applied) == sorted(patch.function for patch in INSTALLED)


@each_row
def test_a_module_that_lacks_what_a_row_needs_is_left_alone(patch):
    module = types.SimpleNamespace()
    with pytest.warns(UserWarning, match=re.escape(patch.reason)) as warned:
        _patches.apply(patch, module)
    assert len(warned) == 1 and not vars(module)


@pytest.fixture
def import_library(monkeypatch, tmp_path):
    """Imports a made-up library, for whose version 2 to 3 there is a patch."""

    def load(source, version, **fields):
        (tmp_path / "made_up.py").write_text(source)
        if version:
            (folder := tmp_path / f"made_up-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: made_up\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        function, calls = "libraries.accelerate:adapt_launchers", {"get_current_device_type": 0}
        row = Patch("made_up", ("2", "3"), "It is slow.", function, "", calls=calls, **fields)
        monkeypatch.setattr(_patches, "PATCHES", [row])
        _patches.install.__wrapped__()
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            return importlib.import_module("made_up"), [str(each.message) for each in warned]

    yield load
    del sys.modules["made_up"], _patches.imports._finder.adapters["made_up"]


def test_another_version_of_the_same_shape_is_patched(import_library):
    module, warned = import_library("get_current_device_type = lambda: ('tpu', 'NO')", "4")
    assert module.get_current_device_type() == ("tpu", "MULTI_GPU") and not warned


@pytest.mark.parametrize("version", ["1", "2.5", "4", None])
def test_a_library_that_has_changed_still_imports(version, import_library):
    module, [warning] = import_library("get_current_device_type = lambda kind: kind", version)
    assert module.get_current_device_type("unpatched") == "unpatched"
    assert "get_current_device_type does not take 0" in warning and "It is slow." in warning
    assert f"made_up 2 to 3, and this is {version or 'an unknown version'}." in warning


@pytest.mark.parametrize(("version", "count"), [("1.9", 0), ("4", 1)])
def test_a_version_from_before_the_feature_is_passed_over(version, count, import_library):
    module, warned = import_library("answer = 1", version, is_new=True)
    assert module.answer == 1 and len(warned) == count


def test_a_library_that_is_the_first_to_import_torch_is_patched_when_it_is_whole(import_library):
    source = """if True:
        from torch_tpu import _patches
        _patches.install.__wrapped__()
        get_current_device_type = lambda: ("tpu", "NO")
    """
    module, warned = import_library(source, "2")
    assert module.get_current_device_type() == ("tpu", "MULTI_GPU") and not warned
    assert type(module.__spec__) is importlib.machinery.ModuleSpec
