"""A cut takes its own thread's ops, and what they depend on."""

import concurrent.futures
import threading

import pytest
import torch
from support import counting

pytestmark = pytest.mark.usefixtures("unverified")


@pytest.fixture
def elsewhere():
    """Calls a function on another thread, which stays alive."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result()


def test_a_cut_leaves_the_half_recorded_step_of_another_thread(elsewhere):
    x = torch.ones(3).to("tpu")
    assert (x * 2).tolist() == [2] * 3
    theirs = elsewhere(lambda: x.cumsum(0))
    with counting() as grown:
        assert (x * 2).tolist() == [2] * 3
    assert grown["programs"] == 0
    with counting() as grown:
        assert theirs.tolist() == [1, 2, 3]
    assert grown["executions"] == 1


def test_what_a_thread_is_handed_is_computed_once(elsewhere):
    handed = elsewhere(lambda: torch.ones(3).to("tpu") * 5)
    assert (handed + 1).tolist() == [6] * 3
    with counting() as grown:
        assert elsewhere(handed.tolist) == [5] * 3
    assert grown["executions"] == 0


def test_the_errors_of_a_thread_that_has_ended_are_raised():
    thread = threading.Thread(target=lambda: torch._assert_async(torch.zeros(1).to("tpu")))
    thread.start()
    thread.join()
    with pytest.raises(RuntimeError, match="assertion failed"):
        # Python's join returns a little before the thread's own state is destroyed.
        for _ in range(10_000):
            torch.tpu.synchronize()
            threading.Event().wait(0.001)


def test_threads_that_train_at_once_compile_what_one_does():
    def train(seed, steps=20):
        weight = torch.full((4, 4), float(seed)).to("tpu").requires_grad_()
        optimizer = torch.optim.SGD([weight], 0.125)
        for _ in range(steps):
            optimizer.zero_grad()
            (weight @ torch.eye(4).to("tpu")).sum().backward()
            optimizer.step()
        return weight.detach().cpu()

    train(0, steps=3)
    with counting() as grown, concurrent.futures.ThreadPoolExecutor(4) as pool:
        weights = list(pool.map(train, range(4)))
    assert grown["programs"] == 0 and grown["executions"] == 4 * 20 * 2
    assert all(weight.eq(seed - 2.5).all() for seed, weight in enumerate(weights))
