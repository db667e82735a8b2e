"""MatrixCompletion at the sizes of MovieLens-100k, 1M and 10M.

Ratings are random, with a long-tailed popularity of items and activity of users. Both
graphs join each node to its 10 nearest neighbors in 8 dimensions. The baseline is the
filter on all users × items, where its size is within the limit.

Target: time and memory grow with the ratings and the queries, not with users × items.
"""

from unittest import mock

import torch
from scipy.spatial import KDTree
from torch_geometric.utils import to_undirected

from benchmarks.timing import measure_median_times, measure_peak_memory, print_table
from torch_geometric_product import Factor, ProductGraph
from torch_geometric_product.models import MatrixCompletion, matrix_completion

SIZES = ((943, 1_682, 10**5), (6_040, 3_706, 10**6), (70_000, 10_000, 10**7))


def build_factor(size):
    points = torch.rand(size, 8)
    neighbors = torch.from_numpy(KDTree(points).query(points, 11)[1][:, 1:])
    edges = [torch.arange(size).repeat_interleave(10), neighbors.flatten()]
    return Factor(to_undirected(torch.stack(edges)))


def measure(user_count, item_count, rating_count):
    shape = user_count, item_count
    model = MatrixCompletion(ProductGraph(*map(build_factor, shape)))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    pairs = torch.stack(
        [torch.randn(n).exp().multinomial(rating_count, True) for n in shape]
    )
    rating = torch.randint(1, 6, (rating_count,))

    def run_step():
        optimizer.zero_grad()
        model.train().loss(pairs, rating).backward()
        optimizer.step()

    predict = torch.no_grad()(lambda: model.eval()(pairs, rating, pairs[:, :1]))
    on_all_entries = mock.patch.object(matrix_completion, "ENTRY_OPERATIONS", 0)
    name = f"{user_count:,} × {item_count:,}, {rating_count:,} ratings"
    for call, run in {"training step": run_step, "one prediction": predict}.items():
        runs = {"ours": run}
        if model.graph.num_nodes <= matrix_completion.MAX_RATING_MATRIX_ENTRIES:
            runs["dense"] = on_all_entries(run)
        seconds = measure_median_times(runs)
        columns = [(seconds[k], measure_peak_memory(runs[k]) / 1e6) for k in runs]
        yield name, call, *columns[0], *(columns[1] if columns[1:] else (None, None))


if __name__ == "__main__":
    torch.manual_seed(0)
    print_table(
        ["size", "call", "seconds", "peak MB", "dense seconds", "dense peak MB"],
        (row for size in SIZES for row in measure(*size)),
    )
