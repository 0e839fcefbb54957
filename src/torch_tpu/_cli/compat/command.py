"""`torch-tpu compat`."""

import argparse
import pathlib
import signal
import sys

from torch_tpu import _registration
from torch_tpu._cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("--out", default="compat", help="the folder for results and tickets (default: compat)")
    add("--timeout", type=positive, default=300, help="seconds for one case (default: 300)")
    add("--file", metavar="OWNER/REPO", help="file the open tickets on GitHub, with gh")
    running = argparse.ArgumentParser(add_help=False, parents=[common])
    add = running.add_argument
    add("--jobs", type=positive, default=1, help="processes (default: 1)")
    add("--again", choices=["failed", "all"], help="repeat cases, instead of going on")

    actions = parser.add_subparsers(dest="action", required=True)
    models = actions.add_parser(
        "models", parents=[running], help="compare small random models with the CPU"
    )
    models.add_argument("cases", nargs="*", metavar="NAME", help="such as llama or 'diffusers/*'")
    suite = actions.add_parser("pytest", parents=[running], help="run a test suite on the device")
    suite.add_argument("cases", nargs="*", metavar="ARGUMENT", help="for pytest, after --")
    actions.add_parser("tickets", parents=[common], help="run the tickets' scripts again")


def _run_cases(options: argparse.Namespace, folder: pathlib.Path) -> bool:
    from torch_tpu._cli.compat import report, runner, tickets

    journal = runner.Journal(folder / f"{options.action}.jsonl")
    done = {
        case
        for case, outcome in journal.outcomes.items()
        if options.again != "all" and not (options.again and outcome.cause)
    }
    command = [f"torch_tpu._cli.compat.{options.action}_worker", *options.cases]
    workers = runner.Runner(command, folder / f"{options.action}.log", options.timeout)
    cases = workers.run(lambda case: case not in done, journal, options.jobs)
    if not cases:
        raise ValueError(f"no case was found for {' '.join(options.cases) or 'this folder'}")
    outcomes = {case: journal.outcomes[case] for case in cases}
    (folder / f"{options.action}.md").write_text(report.page(outcomes))
    tickets.Tickets(folder / "tickets").add(outcomes)
    print(report.table(outcomes))
    if all(outcome.status == "no reference" for outcome in outcomes.values()):
        raise ValueError(f"nothing could be compared; see {folder / options.action}.md")
    return all(outcome.status != "failed" for outcome in outcomes.values())


def run(options: argparse.Namespace) -> int:
    """Gives 0 if nothing failed, 1 if something did, and 2 on an error."""
    from torch_tpu._cli.compat.tickets import Tickets

    folder = pathlib.Path(options.out).expanduser().absolute()
    # Workers are in sessions of their own, and would outlive a process that was just terminated.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _registration.require_device()
        if options.action == "tickets":
            if not folder.is_dir():
                raise ValueError(f"there is no run in {folder}")
            passed = None
        else:
            folder.mkdir(parents=True, exist_ok=True)
            passed = _run_cases(options, folder)
        tickets = Tickets(folder / "tickets")
        tickets.check(options.timeout)
        if options.file:
            tickets.file(options.file)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"torch-tpu compat: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    for name, ticket in tickets.all.items():
        print(f"{'fixed' if ticket.fixed else 'open '} {tickets.folder / name}.md {ticket.url}")
    if passed is None:
        passed = all(ticket.fixed for ticket in tickets.all.values())
    return 0 if passed else 1
