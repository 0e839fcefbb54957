"""Writes compile_commands.json at the top of the checkout, where clangd looks for it."""

import argparse
import json
import pathlib

import compile_commands

ROOT = pathlib.Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=pathlib.Path, default=ROOT / "build")
    parser.add_argument("--out", type=pathlib.Path, default=ROOT / "compile_commands.json")
    options = parser.parse_args()
    try:
        entries = compile_commands.read(options.build)
    except FileNotFoundError:
        parser.error(f"there is no build in {options.build}; run `make setup` first")
    options.out.write_text(json.dumps(entries, indent=1))
    print(f"wrote {options.out}, for {len(entries)} files")


if __name__ == "__main__":
    main()
