import pytest
import torch
from support import compare

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_a_graph_network_trains_with_a_sparse_adjacency(name, layout):
    from torch_geometric import nn

    def train(_, first, second, x, adjacency, labels):
        optimizer, losses = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.3), []
        for _ in range(4):
            scores = second(first(x, adjacency).relu(), adjacency)
            loss = torch.nn.functional.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return losses

    layer, edges = getattr(nn, name), (torch.rand(30, 30) < 0.2).float().to_sparse(layout=layout)
    losses = compare(
        train, layer(8, 16), layer(16, 3), torch.randn(30, 8), edges, torch.arange(30) % 3
    )
    assert losses[-1] < losses[0]
