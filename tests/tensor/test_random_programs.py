"""A seeded slice of `make fuzz`."""

import sys

import pytest
import torch
from fuzz.generate import generate
from fuzz.program import Program, failure, shrink
from support import counting

pytestmark = [
    pytest.mark.usefixtures("unverified", "fresh_dynamo"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.mark.parametrize("first", [0, 25])
def test_random_programs_agree_with_the_cpu(first):
    for program in map(generate, range(first, first + 25)):
        assert not failure(program), str(shrink(program))


def test_random_loops_and_threads_agree_with_the_cpu(monkeypatch):
    monkeypatch.setattr(sys.modules[generate.__module__], "LOOP_SHARE", 0.3)
    monkeypatch.setattr(sys.modules[generate.__module__], "THREADED_SHARE", 0.5)
    with counting() as grown:
        for program in map(generate, range(8)):
            assert not failure(program), str(shrink(program))
    assert grown["launches"] > grown["executions"]


def test_random_mistakes_and_serialising_agree_with_the_cpu(monkeypatch):
    for share in ("MISTAKE_SHARE", "RELOAD_SHARE"):
        monkeypatch.setattr(sys.modules[generate.__module__], share, 0.25)
    programs = list(map(generate, range(12)))
    for program in programs:
        assert not failure(program), str(shrink(program))
    assert all(sum(word in str(each) for each in programs) > 5 for word in ("caught", "reloaded"))


def test_a_planted_fault_is_found_and_shrunk():
    inputs = ["a = make((n, m), torch.float32)", "b = make((m,), torch.float32)"]
    lines = ["x = a + b", "y = a[1:]", "read(x)", "z = y.tril(0)", "target(x).add_(source(b))"]
    program = Program(inputs + lines, [(3, 4), (5, 4)], "DEFER_NEVER", compiled=False)
    with torch.library._scoped_library("aten", "IMPL") as faults:
        faults.impl("tril", lambda x, diagonal=0: x.clone(), "PrivateUse1")
        shrunk = shrink(program)
    assert shrunk == Program([*inputs, lines[1], lines[3]], [(5, 4)], "DEFER_AND_FUSE", False)
    assert not failure(program)
