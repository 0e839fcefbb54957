"""What `torch-tpu` does with its input and its surroundings. None of it needs libtpu."""

import argparse
import importlib.metadata
import json
import sys

import pytest
import torch
import torch.distributed as dist
from support import run_python

from torch_tpu.__main__ import main
from torch_tpu._cli.arguments import positive
from torch_tpu._planner import models


def test_commas_group_thousands_and_make_no_lists():
    assert list(map(positive, [" 8", "8,192", "1_048_576"])) == [8, 8192, 1 << 20]
    for text in ("1,8", "1,1024", ",512", "0", "8k"):
        with pytest.raises(argparse.ArgumentTypeError):
            positive(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_is_read_as_editors_save_it(encoding, tmp_path):
    text = json.dumps({"model_type": "llama", "num_hidden_layers": 3}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    for path in (tmp_path, tmp_path / "config.json"):
        assert models.load_config(str(path)).num_hidden_layers == 3


@pytest.mark.slow
def test_prepare_has_a_process_group_on_one_chip_too():
    # Too large for any slice, so nothing is compiled.
    x, sizes = torch.empty(1 << 40, device="meta"), []
    plan = torch.tpu.plan(torch.neg, x, prepare=lambda _: sizes.append(dist.get_world_size()))
    assert sizes[0] == 1 and not plan.fits and not dist.is_initialized()


def test_where_the_device_is_not_registered_plan_adds_it_and_compat_says_so(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 1 << 30}
    (tmp_path / "config.json").write_text(json.dumps(config))
    script = """
        import sys
        from torch_tpu.__main__ import main
        folder = sys.argv[1]
        for sys.argv[1:] in (["compat", "models", "--out", folder], ["plan", folder]):
            print("status", main())
    """
    child = run_python(script, tmp_path, TORCH_TPU_PLATFORM="off")
    assert child.stdout.startswith("status 2") and "not registered" in child.stderr
    assert child.stdout.endswith("status 1\n") and "Does not fit" in child.stdout


def test_doctor_notices_googles_package(monkeypatch, capsys, tmp_path):
    (folder := tmp_path / "torch_tpu-0.1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: torch-tpu\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TORCH_TPU_CPU_DEVICES", "1")
    monkeypatch.setattr(sys, "argv", ["torch-tpu", "doctor"])
    assert main() == 1 and "Uninstall both" in capsys.readouterr().out


def full_report(monkeypatch, tmp_path, *names):
    from torch_tpu._cli import checks

    monkeypatch.setattr(
        checks, "CHECKS", {name: checks.CHECKS.get(name) for name in names or checks.CHECKS}
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["torch-tpu", "doctor", "--full"])
    return main(), (tmp_path / "torch-tpu-report.txt").read_text()


def test_a_check_that_hangs_costs_that_check(monkeypatch, tmp_path):
    from torch_tpu._cli import doctor

    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\nif 'hangs' in sys.orig_argv: time.sleep(999)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "_seconds_for", lambda name: 1 if name == "hangs" else 200)
    status, report = full_report(monkeypatch, tmp_path, "hangs", "donation")
    assert (
        status == 1 and "FAILED: no answer in 1 s" in report and "ok: an update in place" in report
    )


@pytest.mark.slow
def test_every_check_of_the_doctor(monkeypatch, tmp_path):
    status, report = full_report(monkeypatch, tmp_path)
    assert status == 0 and report.count(" ok: ") == 8 and "TFLOP/s" in report, report


def test_the_version():
    child = run_python("import runpy; runpy.run_module('torch_tpu', None, '__main__')", "--version")
    assert child.stdout == f"open-torch-tpu {importlib.metadata.version('open-torch-tpu')}\n"
