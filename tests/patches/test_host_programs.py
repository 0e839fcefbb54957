"""A program for the CPU runs as it did before the device was installed."""

import torch
from support import run_python, to_host
from torch import nn


def test_data_parallel_leaves_a_model_where_it_is():
    model, x = nn.Linear(6, 3), torch.randn(4, 6)
    expected, wrapped = model(x), nn.DataParallel(model)
    assert torch.equal(wrapped(x), expected) and model.weight.is_cpu
    # A program for one GPU may count on the wrapper to move both.
    for given in (x.to("tpu"), x):
        torch.testing.assert_close(to_host(wrapped(given)), expected)


def test_a_program_for_the_cpu_never_meets_the_device(tmp_path):
    script = """
        import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.nn.attention import flex_attention as flex
        from torch.utils.checkpoint import checkpoint

        model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.AdamW(model.parameters())
        def step():
            for (x,) in torch.utils.data.DataLoader([(torch.ones(2),)]):
                checkpoint(model, x, use_reentrant=False).sum().backward()
            optimizer.step()

        step()
        if (child := os.fork()) == 0:
            step()
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

        mask = flex.create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 4, 4)
        x = torch.ones(1, 1, 4, 4)
        assert torch.equal(flex.flex_attention(x, x, x, block_mask=mask), x)
        with torch.random.fork_rng(), torch.profiler.profile():
            torch.compile(model.module, backend="aot_eager")(torch.ones(2)).sum().backward()
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        torch.nn.parallel.DistributedDataParallel(model.module)(torch.ones(2)).sum().backward()
        dist.barrier()
        dcp.save(model.state_dict(), checkpoint_id=sys.argv[1])
        dcp.load(model.state_dict(), checkpoint_id=sys.argv[1])
        assert not torch.tpu.is_initialized()

        # And it can still turn to the device.
        (torch.ones(2, device="tpu", requires_grad=True) * 2).sum().backward()
    """
    run_python(script, tmp_path, GLOO_SOCKET_IFNAME="lo")
