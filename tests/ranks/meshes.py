"""The collectives of Google's backend, and JAX functions over a mesh of ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import counting
from torch.testing import assert_close

from torch_tpu._api import exchanges


def of_rank(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def along_a_dimension(rank, size):
    ops, every = torch.tpu.ops, [of_rank(i, 3, 2 * size) for i in range(size)]
    x = every[rank].to("tpu")
    assert_close(ops.all_gather_dim(x, -1).cpu(), torch.cat(every, 1))
    expected = torch.stack(every).amax(0).chunk(size, 1)[rank]
    assert_close(ops.reduce_scatter_dim(x, 1, reduce_op="max").cpu(), expected)
    with pytest.raises(ValueError, match="multiple of"):
        ops.reduce_scatter_dim(x, 0)

    arrived = [torch.empty_like(x), torch.empty_like(x[0])]
    works = [ops.send([x, x[1]], (rank + 1) % size, 3), ops.recv(arrived, (rank - 1) % size, 3)]
    assert all([work.wait() for work in works])
    assert_close([each.cpu() for each in arrived], [every[rank - 1], every[rank - 1][1]])

    mesh = torch.tpu.distributed.topology_aware_mesh((size // 2, 2))
    assert mesh.flatten().tolist() == list(range(size))
    assert dist.DeviceMesh("tpu", mesh).shape == (size // 2, 2)


def ragged_rows(rank, size):
    counts = torch.tensor([[(i + 2 * j) % 3 for j in range(size)] for i in range(size)])
    starts, places = counts.cumsum(1) - counts + 1, (counts + 1).cumsum(0) - counts
    every = [of_rank(i, 2 * size + 1, 3) for i in range(size)]
    output = torch.full((3 * size + 1, 3), -1.0)
    expected = output.clone()
    for i, count in enumerate(counts[:, rank]):
        expected[places[i, rank] :][:count] = every[i][starts[i, rank] :][:count]
    given = (every[rank], output, starts[rank], counts[rank], places[rank], counts[:, rank])
    given = [x.to("tpu", x.dtype if x.is_floating_point() else torch.int32) for x in given]
    for most in (8, 1):
        with mock.patch.object(exchanges, "MOST_RANKS_WITHOUT_A_READ", most):
            result = torch.tpu.ops.ragged_all_to_all(*given, dist.group.WORLD.group_name)
        assert_close(result.cpu(), expected)
    with counting() as grown, torch.tpu.distributed.spmd_safe():
        result = torch.tpu.ops.ragged_all_to_all(*given, dist.group.WORLD.group_name)
    assert grown["executions"] == 1 and grown["bytes_to_host"] == 0, grown
    assert_close(result.cpu(), expected)


def kernels_on_a_mesh(rank, size):
    import jax
    from jax import lax
    from jax.experimental import pallas as pl
    from jax.sharding import PartitionSpec as P

    pallas = torch.tpu.pallas
    mesh = pallas.get_pallas_mesh(("a", "b"), (size // 2, 2))
    both = P(("a", "b"))

    def double(x, result):
        result[...] = x[...] * 2

    def body(x):
        x = pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
        return (
            x + lax.axis_index(("a", "b")),
            lax.psum(x, ("a", "b")),
            lax.ppermute(x, "b", [(0, 1)]),
            lax.all_to_all(x, "b", 1, 0, tiled=True),
            lax.psum_scatter(lax.all_gather(x, "b", tiled=True), "b", tiled=True),
        )

    def function(x: jax.Array) -> list[jax.Array]:
        specs = both, P(), both, both, both
        sharded = jax.jit(
            jax.shard_map(body, mesh=mesh, in_specs=both, out_specs=specs, check_vma=False)
        )
        return [*sharded(x), x.sum(0)]

    op = pallas.jax_op("mesh::all", function, mesh=mesh, input_partition_specs=[both])
    every = [of_rank(i, 8, 128) for i in range(size)]
    pair = [2 * x for x in every[rank // 2 * 2 :][:2]]
    expected = [
        2 * every[rank] + rank,
        2 * sum(every),
        pair[0] * (rank % 2),
        torch.cat([x.chunk(2, 1)[rank % 2] for x in pair]),
        4 * every[rank],
        sum(every).sum(0),
    ]
    for run in (op, torch.compile(lambda x: op(x), fullgraph=True)):
        assert_close([x.cpu() for x in run(every[rank].to("tpu"))], expected, atol=1e-4, rtol=1e-4)

    abstract = jax.sharding.AbstractMesh((size,), ("r",))

    def mean(x: jax.Array) -> jax.Array:
        return jax.shard_map(
            lambda x: lax.pmean(x, "r") + x, mesh=abstract, in_specs=P("r"), out_specs=P("r")
        )(x)

    specs = {"input_partition_specs": [("r",)], "output_partition_specs": [(None, "r")]}
    result = pallas.jax_op("mesh::mean", mean, mesh=abstract, **specs)(every[rank].to("tpu"))
    assert_close(
        result.cpu(), torch.cat([sum(every) / size + x for x in every]).chunk(size, 1)[rank]
    )

    def in_a_loop(x: jax.Array) -> jax.Array:
        def turns(x):
            return lax.fori_loop(0, 3, lambda _, x: lax.psum(x, "r"), x)

        return jax.shard_map(turns, mesh=abstract, in_specs=P(), out_specs=P())(x)

    with pytest.raises(NotImplementedError, match="other ranks from inside a scan"):
        pallas.jax_op("mesh::loop", in_a_loop, mesh=abstract)(every[rank].to("tpu"))
