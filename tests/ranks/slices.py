"""What hangs on a slice and not between CPU processes. These run on the posing plugin."""

import datetime
import os
import pathlib
import time

import pytest
import torch
import torch.distributed as dist
from support import counting

from ranks import parallelism


def own(rank):
    return torch.full((3,), rank + 1.0).to("tpu")


def one_rank_may_begin_alone(rank, size):
    """It must come first."""
    if rank == 0:
        assert own(rank).sum().item() == 3
    dist.barrier()


def both_send_and_then_receive(rank, size):
    x, other = own(rank), 1 - rank
    sent = [dist.isend(own(rank) * tag, other, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        assert dist.recv(x, tag=tag) == other and x.tolist() == [tag * (other + 1)] * 3
    for work in sent:
        work.wait()


def batches_keep_to_the_devices(rank, size):
    x, y, other = own(rank), own(rank), 1 - rank
    with counting() as grown:
        batch = [dist.P2POp(dist.isend, x, other), dist.P2POp(dist.irecv, y, other)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    assert grown["bytes_to_host"] == 0 and y.tolist() == [other + 1] * 3


def a_batch_meets_a_lone_message(rank, size):
    x = own(rank)
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x * 5, 1)])[0].wait()
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 1)])[0].wait()
    else:
        dist.recv(x, 0)
        dist.send(x.add_(1), 0)
    assert x.tolist() == [6] * 3


def a_planted_send_by_the_device_holds_up_later_work(rank, size):
    """If lone messages went this way, `both_send_and_then_receive` would hang."""
    has_come = pathlib.Path(os.environ["POSE_FOLDER"], "receiver")
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, own(rank), 1)])
        assert own(rank).sum().item() == 3 and has_come.exists()
    else:
        time.sleep(1)
        has_come.touch()
        dist.recv(own(rank), 0)
        torch.tpu.synchronize()


def a_pipeline_keeps_to_the_devices(rank, size):
    def count():
        return len(list(pathlib.Path(os.environ["POSE_FOLDER"]).glob("message-*")))

    before = count()
    dist.barrier()
    parallelism.pipeline(rank, size)
    dist.barrier()
    # Steps, micro-batches, directions, and the links between the stages of both schedules.
    assert count() - before >= 4 * 4 * 2 * (1 + 3)


def a_message_that_never_comes_is_an_error(rank, size):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, own(rank), 1, group)])
        assert own(rank).sum().item() == 3
    dist.barrier()
