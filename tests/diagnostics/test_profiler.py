"""Seeing where the time goes: the profiler, dumps, progress and the cache's command."""

import json
import os
import pathlib
import pty
import subprocess
import sys

import torch
import tpu_text
from support import STRICT_PLUGIN, run_python
from torch.profiler import ProfilerActivity, profile

from torch_tpu.__main__ import main


def work():
    return (torch.ones(64, 64).to("tpu").sin() * 2).cpu()


def spans_by_track(profiler, folder):
    profiler.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    rows = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = {}
    for event in events:
        if event["ph"] == "X" and (row := rows.get((event["pid"], event["tid"]), "")).startswith(
            "tpu:"
        ):
            tracks.setdefault(row, []).append(event)
    return tracks


def test_the_trace_has_tracks_for_the_device(tmp_path):
    with profile() as profiler:
        work()
        work()
    tracks = spans_by_track(profiler, tmp_path)
    names = {row: [span["name"] for span in spans] for row, spans in tracks.items()}
    assert names["tpu:0 Recording"] == ["record 2 ops"] * 2
    assert names["tpu:0 Compiles"] == ["compile"]
    assert names["tpu:0 Transfers"] == ["to the device", "to the host"] * 2
    assert all(span["args"]["bytes"] == 64 * 64 * 4 for span in tracks["tpu:0 Transfers"])
    compiled, (first, second) = tracks["tpu:0 Compiles"][0], tracks["tpu:0 Executions"]
    assert first["name"] == second["name"]
    assert compiled["ts"] + compiled["dur"] <= first["ts"] < second["ts"]
    assert first["name"] in {event.key for event in profiler.key_averages()}


def test_a_profile_of_the_host_alone_has_none(tmp_path):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    assert spans_by_track(profiler, tmp_path) == {}


PROFILED = """
    import torch
    with torch.profiler.profile():
        torch.ones(2).to("tpu").cpu()
    torch.tpu.synchronize()
"""


def test_a_profiler_config_reaches_the_plugin(tmp_path):
    script = """
        import sys, torch
        config = torch.tpu.profiler.TpuProfilerConfig(
            host_tracer_level=3, run_dir=sys.argv[1], worker_rank=7, experimental_options={"k": 5}
        )
        with torch.profiler.profile(experimental_config=config):
            torch.ones(3).to("tpu").sum().item()
    """
    folder = tmp_path / "a #1,\né:"
    run_python(script, folder, TORCH_TPU_PLATFORM=STRICT_PLUGIN, TORCH_TPU_XPROF_SESSION_ID="job")
    [saved] = folder.glob("plugins/profile/job/7.*.xplane.pb")
    assert saved.read_bytes().startswith(b"\x10\x03\x18\x01")
    assert b"\x0a\x01k\x12\x02\x18\x05" in saved.read_bytes()


def test_a_named_scope_is_in_the_trace_and_in_the_program():
    name = 'odd "name\\\né'

    @torch.tpu.profiler.named_scope(name)
    def inner(x):
        return x.sin()

    x = torch.ones(3).to("tpu")
    with tpu_text.checking() as texts, profile() as profiler:
        with torch.tpu.profiler.named_scope("outer"):
            y = inner(x)
        y.cos().cpu()
    assert 'loc("outer/odd \\22name\\5C\\0A\\C3\\A9/aten::sin")' in texts[0]
    assert 'loc("aten::cos")' in texts[0]
    assert {"outer", name} <= {event.key for event in profiler.key_averages()}


def test_the_plugins_own_profile_is_saved_for_xprof(tmp_path):
    run_python(PROFILED, TORCH_TPU_PLATFORM=STRICT_PLUGIN, TORCH_TPU_PROFILE_DIR=tmp_path)
    [saved] = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert saved.read_text().endswith(" create start stop")

    child = run_python(PROFILED, TORCH_TPU_PLATFORM="cpu", TORCH_TPU_PROFILE_DIR=tmp_path)
    assert "xla_cpu_pjrt.so has no profiler" in child.stderr


def test_dumps_name_the_ops_before_and_after_optimisation(tmp_path, monkeypatch, libtpu):
    monkeypatch.setenv("TORCH_TPU_DUMP_DIR", str(tmp_path))
    work()
    files = sorted(tmp_path.iterdir())
    assert sorted("".join(file.suffixes) for file in files) == [
        ".hlo",
        ".ir",
        ".mlir",
        ".v6e-1.hlo",
        ".v6e-1.mlir",
    ]
    assert all("aten::sin" in file.read_text() for file in files)


def test_a_dump_has_the_graph_after_each_pass(tmp_path, monkeypatch, unverified):
    monkeypatch.setenv("TORCH_TPU_DUMP_DIR", str(tmp_path))
    torch.rand(3, device="tpu").cpu()
    (dump,) = tmp_path.glob("*.ir")
    before, _, after = dump.read_text().partition("// after expand-threefry:")
    assert before.startswith("// as closed:") and "// after expand-top-k: no change" in before
    assert "Threefry(" in before and "Threefry(" not in after and "// aten::uniform_" in after


def test_a_long_compile_shows_itself_on_a_terminal(tmp_path):
    """The dump is a pipe that nobody reads until the notice has come."""
    script = """if True:
        import os, pathlib, torch
        from torch_tpu import _C
        def work(): torch.ones(3).to("tpu").cos().cpu()
        work()
        [dump] = pathlib.Path(os.environ["TORCH_TPU_DUMP_DIR"]).glob("*.mlir")
        os.remove(dump)
        os.mkfifo(dump)
        _C.forget_programs()
        print(dump, flush=True)
        work()
    """
    terminal, inner = pty.openpty()
    environment = os.environ | {"TORCH_TPU_DUMP_DIR": str(tmp_path), "TORCH_TPU_VERIFY": "off"}
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=inner,
        text=True,
    ) as child:
        os.close(inner)
        dump, shown = child.stdout.readline().strip(), b""
        while b" s compiling " not in shown:
            shown += os.read(terminal, 1024)
        pathlib.Path(dump).read_text()
    os.close(terminal)
    assert child.returncode == 0


def test_the_cache_command_clears_only_its_own_files(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["torch-tpu", "cache", *arguments])
        assert main() == 0
        return capsys.readouterr().out

    assert "is off" in command()
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path))
    run_python("import torch; torch.ones(3, device='tpu').cpu()")
    (tmp_path / "notes.txt").write_text("mine")
    assert f"{tmp_path}: 1 entries" in command()
    assert "Removed 1 entries" in command("clear")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
