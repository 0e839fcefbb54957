"""The command `torch-tpu`."""

import argparse
import sys

from torch_tpu import __version__


def main() -> int:
    parser = argparse.ArgumentParser(prog="torch-tpu", description='Tools for the device "tpu".')
    parser.add_argument("--version", action="version", version=f"open-torch-tpu {__version__}")
    # That must answer even where the rest cannot load.
    if sys.argv[1:] == ["--version"]:
        parser.parse_args()
    try:
        from torch_tpu._cli import cache, doctor, plan
        from torch_tpu._cli.compat import command as compat
        from torch_tpu._cli.run import command as run
    except ImportError as error:
        print(f"torch-tpu: {error}", file=sys.stderr)
        return 2

    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    for name, module, summary in (
        ("run", run, "run a script that was written for CUDA"),
        ("doctor", doctor, "describe this installation and check that it works, for a bug report"),
        ("plan", plan, "compile a language model for a TPU slice, and tell whether it fits"),
        ("cache", cache, "show or clear the disk cache of compiled programs"),
        ("compat", compat, "compare models or a test suite with the CPU, and write tickets"),
    ):
        command = add(name, summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args()
    status: int = options.run(options)
    return status


if __name__ == "__main__":
    sys.exit(main())
