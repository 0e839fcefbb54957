"""The command `torch-tpu`."""

import argparse
import sys

from torch_tpu import _doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="torch-tpu", description='Tools for the device "tpu".')
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "describe this installation and check that it works, for a bug report"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(run=_doctor.run)
    status: int = parser.parse_args().run()
    return status


if __name__ == "__main__":
    sys.exit(main())
