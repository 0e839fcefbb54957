"""A seeded slice of `make conformance`: a few samples of every entry, and some other checks."""

import zlib

import pytest
from conformance import checks, exceptions, overloads
from support import stop_verifying

SAMPLES = 2
# The checks that run besides the first of each entry, and those that are checked for a TPU.
OTHERS = {"one_in": 40, "seed": 20}
VERIFIED = {"one_in": 8, "seed": 4}
# Those of them that `make test` has time for.
QUICK = {"one_in": 6, "seed": 1}


def is_chosen(check, one_in, seed):
    return zlib.crc32(f"{check} {seed}".encode()) % one_in == 0


def cases():
    seen = set()
    for check in checks.all_checks():
        is_overload = check.suite == "overload"
        if is_overload or check.name not in seen or is_chosen(check, **OTHERS):
            # The other overloads wait a minute for their samples.
            is_quick = (
                overloads.listed_samples(check.name) if is_overload else is_chosen(check, **QUICK)
            )
            marks = () if is_quick else pytest.mark.slow
            yield pytest.param(check, id=str(check), marks=marks)
        seen.add(check.name)


@pytest.mark.parametrize("check", list(cases()))
def test_matches_the_cpu(check, monkeypatch):
    if not is_chosen(check, **VERIFIED):
        stop_verifying(monkeypatch)
    outcome = checks.run(check, SAMPLES)
    if outcome.status == "skipped":
        pytest.skip(outcome.detail)
    if outcome.status == "refused" and check.dtype in ("float64", "complex64"):
        pytest.skip("A TPU only emulates this dtype, and not for every op.")
    assert outcome.status in ("pass", "empty"), outcome.detail
    assert not outcome.on_host or exceptions.runs_on_host(check)
