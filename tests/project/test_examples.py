"""Each example, run briefly as a user would."""

import argparse
import os
import pathlib
import re
import subprocess
import sys

import numpy
import PIL.Image
import pytest
import ranks
import transformers as hf
from support import SMOL

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_children")]

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
NOT_EXAMPLES = {"common.py", "generate.py"}  # The second is the demo, in test_generate.py.
MODES = [pytest.param([], id="eager"), pytest.param(["--compile"], id="compiled")]


def run(name, *arguments, processes=1, typed="", status=0):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={ranks.free_port()}"]
    child = subprocess.run(
        [sys.executable, *launcher * (processes > 1), EXAMPLES / name, *map(str, arguments)],
        # Other tests compile these architectures for a TPU.
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_TPU_VERIFY": "off"},
        input=typed,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert child.returncode == status, child.stderr[-4000:]
    return child.stderr if status else child.stdout


def figures(text):
    return [float(each) for each in re.findall(r"\d+\.\d+", text)]


@pytest.mark.parametrize("name", sorted({x.name for x in EXAMPLES.glob("*.py")} - NOT_EXAMPLES))
def test_help(name):
    text = run(name, "--help")
    assert "--device" in text and "--compile" in text


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("processes", [1, 3])
def test_llama(mode, processes):
    question = "What is the capital of France?\n"
    assert "Paris" in run("llama.py", "--tokens=8", *mode, processes=processes, typed=question)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["Qwen3", "Qwen3Moe"])
def test_qwen_with_a_small_random_checkpoint(kind, mode, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    config = getattr(hf, f"{kind}Config")(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        moe_intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    arguments = ["qwen.py", "--model", tmp_path, "--tokens=4"]
    heading, answer = run(*arguments, *mode).split("\n", 1)
    assert heading.startswith(f"{kind}ForCausalLM") and heading.endswith("tpu:0")
    assert answer == run(*arguments, "--device=cpu").split("\n", 1)[1]


@pytest.mark.parametrize("mode", MODES)
def test_resnet_classifies(mode, tmp_path):
    y, x = numpy.mgrid[:224, :224]
    maze = 255 * (numpy.maximum(abs(x - 112), abs(y - 112)) // 8 % 2)
    PIL.Image.fromarray(maze.astype("uint8")).save(tmp_path / "a maze.png")
    lines = run("resnet_classify.py", tmp_path / "a maze.png", *mode).splitlines()
    assert lines[0].endswith("a maze.png") and "maze" in lines[1]


@pytest.mark.parametrize("mode", MODES)
def test_resnet_trains_on_two_ranks(mode):
    [accuracy] = figures(run("resnet_train.py", "--steps=60", *mode, processes=2))
    assert accuracy > 0.9


@pytest.mark.parametrize("mode", MODES)
def test_dlrm(mode):
    before, between, after = figures(run("dlrm.py", "--steps=100", *mode))
    assert before < 0.6 < between < after and after > 0.8


@pytest.mark.parametrize("mode", MODES)
def test_mingpt_learns_a_file_that_windows_saved(mode, tmp_path):
    line = "the café is by the quay\n"
    (tmp_path / "a.txt").write_text(line * 20, encoding="utf-16", newline="\r\n")
    sizes = ["--steps=60", "--layers=1", "--characters=70"]
    assert line in run("mingpt.py", tmp_path / "a.txt", *sizes, *mode)


def test_a_sample_is_shown_on_a_terminal_that_lacks_its_letters(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "a.txt").write_text("é" * 100, encoding="utf-8")
    assert r"\xe9" in run("mingpt.py", tmp_path / "a.txt", "--steps=1", "--device=cpu")


def test_bad_input_is_named(tmp_path):
    assert "missing.txt" in run("mingpt.py", tmp_path / "missing.txt", status=2)
    assert "but got gpu" in run("dlrm.py", "--device=gpu", status=2)
    assert "is a folder" in run("unet_sample.py", "--out", tmp_path, status=2)


def test_files_are_read_as_they_were_meant(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    import common
    import mingpt

    text, file = "déjà vu " * 20, tmp_path / "file"
    for data in (text.encode("windows-1252"), text.encode("utf-8-sig"), text.encode() + b"\xc3"):
        file.write_bytes(data)
        assert mingpt.text_file(file).startswith(text)
    for data, expected in (
        (text.encode("utf-16"), text),
        (b"\xfe\xff" + text.encode("utf-16-be"), text),
        (text.encode() + b"\x81" + text.encode(), f"{text}\ufffd{text}"),
        (b"plain " * 50_000 + b"caf\xe9", "plain " * 50_000 + "café"),
        (b"\x1b[31mred " * 20, "\x1b[31mred " * 20),
    ):
        file.write_bytes(data)
        assert mingpt.text_file(file) == expected
    file.write_text(text, "utf-16-le")
    with pytest.raises(argparse.ArgumentTypeError, match="plain text"):
        mingpt.text_file(file)
    PIL.Image.new("RGBA", (1, 1)).save(file, "PNG")
    assert common.picture(file).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("mode", MODES)
def test_unet_trains_and_samples(mode, tmp_path):
    first, last = figures(run("unet_train.py", "--steps=20", "--batch=8", "--out", tmp_path, *mode))
    assert last < first / 2
    picture = tmp_path / "new" / "a.png"
    run("unet_sample.py", "--model", tmp_path, "--steps=2", "--count=3", "--out", picture, *mode)
    assert PIL.Image.open(picture).size == (48, 16)


@pytest.mark.parametrize("mode", MODES)
def test_the_pallas_kernel_trains_as_the_formula_does(mode):
    first, last = figures(run("pallas_kernel.py", "--steps=10", *mode))
    assert last < first
    expected = figures(run("pallas_kernel.py", "--steps=10", "--device=cpu"))
    assert [first, last] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("mode", MODES)
def test_pretrain(mode):
    options = ["--tensor=2", "--steps=8", "--layers=2", "--length=32", *mode]
    output = run("pretrain.py", *options, processes=4)
    losses = [
        float(x) for x in re.findall(r"loss ([\d.]+), [\d,]+ tokens a second, [\d.]+% of", output)
    ]
    assert len(losses) == 8 and losses[-1] < losses[0] - 1
