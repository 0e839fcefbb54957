import hashlib
import importlib.metadata
import subprocess
import sys
import tarfile
import urllib.request
import zipfile

import zstandard

# Later builds of this release, and later releases, carry no tests.
PACKAGE = "pytorch-2.8.0-cpu_generic_py311_h63106fc_0"
ADDRESS = f"https://conda.anaconda.org/conda-forge/linux-64/{PACKAGE}.conda"
DIGEST = "7fbfc7db0906848bb82e595068926a635a90bf2f123a9a2a22a86cfa98f7935b"


def pytorchs_tests(folder):
    """Gives the folder of the test files."""
    tests, package = folder / "info/test/test", folder / f"{PACKAGE}.conda"
    if (folder / "unpacked").exists():
        return tests
    folder.mkdir(parents=True, exist_ok=True)
    if not package.exists() or hashlib.sha256(package.read_bytes()).hexdigest() != DIGEST:
        urllib.request.urlretrieve(ADDRESS, package)
    assert hashlib.sha256(package.read_bytes()).hexdigest() == DIGEST, f"{package} has changed"
    with (
        zipfile.ZipFile(package) as outer,
        zstandard.open(outer.open(f"info-{PACKAGE}.tar.zst")) as stream,
        tarfile.open(fileobj=stream, mode="r|") as inner,
    ):
        inner.extractall(folder, filter="data")
    (folder / "unpacked").touch()
    return tests


def transformers_tests(folder):
    """Gives the folder of the test files of the release that is installed."""
    version = importlib.metadata.version("transformers")
    tests = folder / f"transformers-{version}/tests"
    if not (tests / "unpacked").exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={folder}"]
        download += ["--no-deps", "--no-binary=transformers", "--no-build-isolation"]
        subprocess.run([*download, f"transformers=={version}"], check=True)
        with tarfile.open(folder / f"transformers-{version}.tar.gz") as sdist:
            sdist.extractall(folder, [x for x in sdist if "/tests/" in x.name], filter="data")
        (tests / "unpacked").touch()
    return tests
