"""Installs one form of the package into new environments, and runs the demo in each."""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile
import tomllib

ROOT = pathlib.Path(__file__).resolve().parents[1]
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
SETTINGS = {"TPU_SKIP_MDS_QUERY": "1", "TORCH_TPU_FALLBACK": "error", "TORCH_TPU_PLATFORM": "cpu"}


def run(*command: object, **settings: str) -> None:
    print("+", *command, flush=True)
    environment = os.environ | SETTINGS | {"PYTHONPATH": ""} | settings
    subprocess.run(list(map(str, command)), env=environment, check=True)


def install(python: pathlib.Path, *arguments: object, **settings: str) -> None:
    run(python, *PIP, "install", "--no-compile", *arguments, **settings)


def new_environment(interpreter: str, name: str) -> pathlib.Path:
    run(interpreter, "-m", "venv", name)
    return pathlib.Path(name, "bin", "python").absolute()


def demo(python: pathlib.Path) -> None:
    # A device that is only partly registered shows as a warning.
    run(python, "-W", "error:torch_tpu could not", "-m", "torch_tpu", "doctor")
    run(python, ROOT / "examples" / "generate.py")


def check_wheel(interpreter: str, torches: list[str], beside: list[str]) -> None:
    """One wheel, for all these versions of torch."""
    pythons = [new_environment(interpreter, f"torch-{version}") for version in torches]
    for python, version in zip(pythons, torches, strict=True):
        install(python, f"torch=={version}")
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    install(pythons[0], *(need for need in needs if not need.startswith("torch==")))
    folders = [next(python.parents[1].glob("lib/*/site-packages/torch")) for python in pythons]
    build = ["wheel", "--no-build-isolation", "--no-deps", "--wheel-dir=dist", ROOT]
    build += [f"--config-settings=build-dir={pathlib.Path('build').absolute()}"]
    run(pythons[0], *PIP, *build, BUILD_FOR_TORCH=":".join(map(str, folders)))
    [wheel] = pathlib.Path("dist").glob("*.whl")
    for python, version in zip(pythons, torches, strict=True):
        packages = [wheel, *beside] if beside else [f"{wheel}[examples]"]
        # In a folder that was kept, pip would take the last build for this one.
        run(python, *PIP, "uninstall", "--quiet", "--yes", "open-torch-tpu")
        # With no PATH there is no compiler.
        install(python, *packages, f"torch=={version}", PATH="")
        demo(python)


def check_source(interpreter: str, source: str) -> None:
    python = new_environment(interpreter, "environment")
    # In two steps, as the pip of Python 3.11 refuses `name[extra] @ git+file://...`.
    install(python, source)
    install(python, "open-torch-tpu[examples]")
    demo(python)


def check(options: argparse.Namespace) -> None:
    if options.form == "wheel":
        check_wheel(options.python, options.torch, options.beside)
    elif options.form == "git":
        check_source(options.python, f"git+{ROOT.as_uri()}")
    else:
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir=dist", ROOT)
        [sdist] = pathlib.Path("dist").absolute().glob("*.tar.gz")
        check_source(options.python, sdist.as_uri())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=["wheel", "sdist", "git"])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--torch", nargs="+", default=["2.13.0"], help="the wheel's versions")
    parser.add_argument("--beside", nargs="+", default=[], help="in place of the extra `examples`")
    parser.add_argument("--keep", type=pathlib.Path, help="work in this folder, and leave it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or pathlib.Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        check(options)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
