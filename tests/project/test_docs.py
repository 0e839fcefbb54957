"""The manual's code runs, and what it points to exists."""

import pathlib
import re
import sys

import pytest
import ranks
from support import run_python

from torch_tpu import _C

ROOT = pathlib.Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_python_of_a_page_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels").symlink_to(ROOT / "kernels")
    (tmp_path / "page").mkdir()
    (script := tmp_path / "page" / "code_of_page.py").write_text(code_of(page))
    if page.name == "distributed.md":
        job = [
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={ranks.free_port()}",
        ]
        run_python(
            pathlib.Path(sys.executable).with_name("torchrun"),
            *job,
            script,
            GLOO_SOCKET_IFNAME="lo",
        )
    else:
        run_python(script)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_paths_and_commands_exist():
    rules = re.findall(r"^([\w -]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    targets = " ".join(rules).split()
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\w`?\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = (page.parent / file).resolve() if file else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), (page, anchor)
        for path in re.findall(
            r"[` ]((?:csrc|src|tests|tools|benchmarks|notebooks)/[\w/.]*)", text
        ):
            assert (ROOT / path).exists(), page
        assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= set(targets), page


def test_every_setting_and_folder_is_described():
    listed = re.findall(r"^\| `(TORCH_TPU_\w+)`", PAGES[ROOT / "docs/usage.md"], re.MULTILINE)
    googles = re.findall(r"`([A-Z_]{9,})`", PAGES[ROOT / "docs/migrating.md"])
    listed = {*listed, *({f"TORCH_TPU_{name}" for name in googles} & set(_C.setting_names()))}
    assert sorted(listed) == sorted(_C.setting_names())
    folders = re.findall(r"^\| `csrc/(\w+)/`", PAGES[ROOT / "docs/architecture.md"], re.MULTILINE)
    assert sorted(folders) == sorted(path.name for path in (ROOT / "csrc").iterdir())
