"""The build's commands, in a form that Clang's tools can read."""

import itertools
import json
import pathlib
import shlex
from typing import Any


def read(build: pathlib.Path) -> list[dict[str, Any]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    # A file that is built for several instruction sets is read as for the last.
    sources = {entry["file"]: entry for entry in entries if entry["file"].endswith(".cc")}
    for entry in sources.values():
        # Only these flags, since Clang cannot read GCC's precompiled header.
        words = shlex.split(entry.pop("command"))
        flags = [word for word in words if word.startswith(("-D", "-I", "-m", "-std"))]
        flags += [f"-isystem{to}" for flag, to in itertools.pairwise(words) if flag == "-isystem"]
        entry["arguments"] = [words[0], *flags, entry["file"]]
    return list(sources.values())
