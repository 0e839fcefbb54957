"""The arguments of `torch-tpu run`, and the start of the program."""

import argparse
import os
import runpy
import sys
import traceback
import types

from torch_tpu._registration import require_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM ...",
        help="a script and its arguments; or torchrun, with its own and then those",
    )


def _torchrun(words: list[str]) -> None:
    from torch.distributed import run as launcher

    options = launcher.parse_args(words)
    if options.no_python or options.run_path:
        sys.exit("torch-tpu run: torchrun must start Python, so drop --no-python and --run-path")
    program = [*(["-m"] if options.module else []), options.training_script]
    options.training_script_args = ["run", *program, *options.training_script_args]
    options.module, options.training_script = True, "torch_tpu"
    launcher.run(options)


def _start(program: str, is_module: bool, arguments: list[str]) -> None:
    from torch_tpu._cli.run import loader

    script = None if is_module else os.path.abspath(program)
    folder = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
    sys.argv = [program, *arguments]
    # Python has put our own folder there, unless it was told to put none.
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]
    loader.install(script, program.partition(".")[0] if is_module else None)
    # As `python -m` does, so that the program's globals are those of __main__ until the exit.
    sys.modules["__main__"] = types.ModuleType("__main__")
    runpy._run_module_as_main(program if is_module else loader.SCRIPT, is_module)  # type: ignore[attr-defined]


def _explain(error: Exception) -> None:
    from torch_tpu._cli.run.unmapped import TRITON

    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        last = traceback.extract_tb(error.__traceback__)[-1]
        error.add_note(f'{last.filename}:{last.lineno}: this cannot be mapped to "tpu": {TRITON}')
    # The traceback begins at the program, as it would without us.
    entry = error.__traceback__
    while entry and (
        entry.tb_frame.f_globals is globals() or entry.tb_frame.f_globals is vars(runpy)
    ):
        entry = entry.tb_next
    sys.excepthook(type(error), error.with_traceback(entry), entry)


def run(options: argparse.Namespace) -> int:
    words = options.words[options.words[:1] == ["--"] :]
    try:
        require_device()
        if not words:
            raise RuntimeError("expected a script, as in: torch-tpu run train.py")
        program, *arguments = words
        is_torchrun = (options.is_module, os.path.basename(program)) in (
            (False, "torchrun"),
            (True, "torch.distributed.run"),
        )
        if not (options.is_module or is_torchrun or os.path.isfile(program)):
            raise RuntimeError(f"there is no file {program!r}")
    except RuntimeError as error:
        print(f"torch-tpu run: {error}", file=sys.stderr)
        return 2
    try:
        _torchrun(arguments) if is_torchrun else _start(program, options.is_module, arguments)
    except Exception as error:
        _explain(error)
        return 1
    return 0
