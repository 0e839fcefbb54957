"""Compares the programs of this build with those of a commit."""

import argparse
import hashlib
import pathlib
import shutil
import subprocess
import sys

from support import BUILD

from . import differences, record

TESTS = pathlib.Path(__file__).parents[1]


def package_of(commit, folder):
    """Builds the commit, once."""
    source, package = folder / "source", folder / "package"
    if not package.exists():
        print(f"Building {commit}", file=sys.stderr)
        source.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=TESTS.parent)
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        install = ["install", "--quiet", "--no-build-isolation", "--no-deps", "--target", package]
        subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    return package


def version_of_the_cases(only):
    files = [*sorted(TESTS.glob("[cfr]*/*.py")), TESTS / "tiny_models.py"]
    files.append(TESTS / "native" / "recording_plugin.cc")
    return hashlib.sha256(
        b"".join([only.encode(), *map(pathlib.Path.read_bytes, files)])
    ).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="a commit")
    parser.add_argument("--only", default="", help="models, operators, random_programs or ranks")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    revision = ["git", "rev-parse", "--verify", "--end-of-options", f"{options.base}^{{commit}}"]
    found = subprocess.run(revision, cwd=TESTS, capture_output=True, text=True)
    if found.returncode != 0:
        parser.error(f"expected a commit, such as BASE=HEAD~1, but got {options.base!r}")
    commit = found.stdout.strip()

    folder = BUILD / "replay"
    before, after = folder / commit / version_of_the_cases(options.only)[:16], folder / "current"
    if not before.exists():
        shutil.rmtree(after, ignore_errors=True)
        record(after, options.only, str(package_of(commit, folder / commit)), options.jobs)
        after.rename(before)
    shutil.rmtree(after, ignore_errors=True)
    record(after, options.only, jobs=options.jobs)

    diffs = differences(before, after)
    changed = [name for name, diff in diffs.items() if diff]
    (folder / "changes.diff").write_text("".join(diffs.values()))
    print(*changed, f"{len(changed)} of {len(diffs)} logs differ from {commit[:7]}", sep="\n")
    if changed:
        sys.exit(f"See {folder / 'changes.diff'}")


main()
