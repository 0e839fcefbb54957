import io

import pytest
import torch
from support import assert_settled, compare, counting, programs_built

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


def thin(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.4)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_moving_printing_saving_and_converting(layout):
    host = thin(5, 6).to_sparse(layout=layout)
    x, file = host.to("tpu"), io.BytesIO()
    assert str(x).count("device='tpu:0'") == 1 and f"nnz={host._nnz()}" in str(x)
    torch.save(x, file)
    file.seek(0)
    with torch.sparse.check_sparse_tensor_invariants():
        loaded = torch.load(file)
    assert loaded.device == x.device
    torch.testing.assert_close(loaded.cpu(), host)

    def program(_, x):
        others = [x.to_sparse(layout=other) for other in LAYOUTS]
        return others, x.to_dense().to_sparse(layout=layout), x.double(), x.t().to_dense()

    compare(program, host)


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_arithmetic(layout):
    def program(_, a, b, x, y):
        sums = [x.add(a, alpha=2), (a + b).to_dense(), a.clone().add_(b).to_dense(), a.sum()]
        scaled = [a * b, a * x, a * 2, a.relu(), -a, x.sparse_mask(a), a.clone().mul_(3)]
        products = [a @ y, y @ a, a @ y[:, 0], torch.addmm(x[:, :5], a, y, beta=2, alpha=3)]
        return sums, [z.to_dense() for z in scaled], products

    a, b = (thin(5, 6).to_sparse(layout=layout) for _ in range(2))
    compare(program, a, b, torch.randn(5, 6), torch.randn(6, 5))


def test_repeated_entries_add_up():
    def program(_, indices, values, y):
        x = torch.sparse_coo_tensor(indices, values, (3, 4), check_invariants=True)
        other = y.t().relu().to_sparse()
        masked = x._sparse_mask_projection(other), other.sparse_mask(x)
        return x.coalesce(), x.to_dense(), x @ y, (x * x).to_dense(), [z.to_dense() for z in masked]

    compare(program, torch.tensor([[2, 0, 2, 1], [1, 3, 1, 0]]), torch.randn(4), torch.randn(4, 3))


@pytest.mark.parametrize(
    ("layout", "reduction"),
    [(LAYOUTS[0], []), *((LAYOUTS[1], x) for x in ([], ["sum"], ["mean"], ["amax"]))],
    ids=str,
)
def test_gradients_of_products(layout, reduction):
    def program(_, a, y):
        z = torch.sparse.mm(a.requires_grad_(), y.requires_grad_(), *reduction)
        z.square().sum().backward()
        return z, a.grad, y.grad

    compare(program, thin(5, 6).to_sparse(layout=layout), torch.randn(6, 3))


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_the_count_of_entries_may_change(layout):
    counts = []
    for entries in (70, 75, 72, 66, 71, 68):
        a = (torch.randperm(400) < entries).view(20, 20) * torch.randn(20, 20)
        compare(lambda _, a, y: a @ y, a.to_sparse(layout=layout), torch.randn(20, 4))
        counts.append(programs_built())
    assert_settled(counts, 3)


@pytest.mark.filterwarnings("ignore:.*has no kernel")
def test_other_ops_run_on_the_host_and_are_counted(monkeypatch):
    a = thin(4, 4).to_sparse()
    with pytest.raises(NotImplementedError, match="TORCH_TPU_FALLBACK"):
        torch.sparse.softmax(a.to("tpu"), 1)
    monkeypatch.setenv("TORCH_TPU_FALLBACK", "warn")
    with counting() as grown:
        compare(lambda _, a: (torch.sparse.softmax(a, 1), (a @ a).to_dense()), a)
    assert grown["cpu_fallbacks"] == 2


@pytest.mark.parametrize("table", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_embeddings_have_sparse_gradients(table):
    def program(device, table, rows):
        for _ in range(2):
            table(rows).square().sum().backward()
        grad = table.weight.grad.coalesce()
        torch.optim.SGD(table.parameters(), lr=0.1).step()
        return grad.indices(), grad.values(), table.weight

    compare(program, table(50, 4, sparse=True), torch.tensor([[1, 7, 7], [49, 1, 0]]))
