"""The paths of `dtw`, on every back end. The oracles are a search of all paths, SciPy's Dijkstra and Whisper."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import workbench as wb
from tests.conftest import INTERPRETING
from tests.helpers import each_type, need
from workbench.kernels.dtw import CONFIG_SPACE

STEPS = [(0, 1), (1, 1), (1, 0)]
SMALL = {"rows": 1, "warps": 1, "tile": 32}  # so that a small matrix spans several bands and tiles


def path_of(cost, where, config=SMALL):
    path = wb.dtw(cost.to(where.device), backend=where.backend, config=config)
    assert (path.dtype, path.device.type) == (torch.int64, where.device)
    assert path[:, 0].tolist() == [0, 0]
    assert (path[:, -1] + 1).tolist() == list(cost.shape)
    assert set(map(tuple, path.diff().T.tolist())) <= set(STEPS)
    return path.cpu()


def price(cost, path):
    return cost.double()[tuple(path)].sum().item()


def cheapest(cost):
    """By Dijkstra's algorithm, for positive costs."""
    cost = cost.double().numpy()
    cell, (rows, columns) = np.arange(cost.size).reshape(cost.shape), cost.shape
    sources = np.concatenate([cell[: rows - down, : columns - right].ravel() for down, right in STEPS])
    targets = np.concatenate([cell[down:, right:].ravel() for down, right in STEPS])
    graph = sparse.csr_matrix((cost.ravel()[targets], (sources, targets)), (cost.size, cost.size))
    return cost[0, 0] + sparse.csgraph.dijkstra(graph, indices=0)[-1]


def every_path(i, j):
    if i < 0 or j < 0:
        return []
    return [[*path, (i, j)] for down, right in STEPS for path in every_path(i - down, j - right)] or [[(0, 0)]]


@given(st.integers(1, 4), st.integers(1, 5), st.data())
def test_no_path_is_cheaper_even_among_ties_and_negative_costs(where, rows, columns, data):
    values = data.draw(st.lists(st.integers(-1, 1), min_size=rows * columns, max_size=rows * columns))
    cost = torch.tensor(values).view(rows, columns).float()
    best = min(price(cost, torch.tensor(path).T) for path in every_path(rows - 1, columns - 1))
    assert price(cost, path_of(cost, where)) == best


def test_the_tie_that_whisper_gets_wrong(where):
    assert path_of(torch.tensor([[0.0, 0.0], [1.0, 0.0]]), where).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (32, 8), (33, 37), (67, 5)], ids=str)
def test_among_many_ties_all_back_ends_take_the_same_cheapest_path(where, shape):
    cost = torch.randint(1, 3, shape).float()
    path = path_of(cost, where)
    assert price(cost, path) == cheapest(cost)
    assert torch.equal(path, wb.dtw(cost.double()))


@each_type
def test_where_nothing_ties_it_is_whispers_path(where, dtype):
    cost = torch.randn((9, 41) if INTERPRETING else (224, 1500)).to(dtype)
    expected = need("whisper.timing").dtw_cpu(cost.double().numpy())
    found = path_of(cost, where, None)
    if dtype == torch.float32:
        assert found.tolist() == expected.tolist()
    else:  # so few digits do tie
        assert torch.equal(found, wb.dtw(cost.float(), backend="torch"))


@pytest.mark.skipif(INTERPRETING, reason="too slow there")
@pytest.mark.parametrize("shape", [(1025, 300), (2500, 7), (3, 40001)], ids=str)
def test_any_number_of_rows_and_columns(where, shape):
    cost = torch.randint(1, 50, shape).float()
    assert price(cost, path_of(cost, where, None)) == cheapest(cost)


def test_infinity_forbids_a_cell(where):
    steps = torch.tensor(STEPS)[torch.randint(3, (50,))]
    planted = torch.cat([torch.zeros(1, 2, dtype=torch.int64), steps.cumsum(0)]).T
    cost = torch.full((planted[:, -1] + 1).tolist(), torch.inf)
    path_of(cost, where)  # when every path is barred, any will do
    cost[tuple(planted)] = -1
    assert torch.equal(path_of(cost, where), planted)


def test_mixed_sizes_in_a_batch_are_the_same_as_one_at_a_time(where):
    shapes = [(5, 9), (0, 7), (35, 3), (1, 1), (4, 0), (8, 16)]
    costs = [torch.randn(shape, device=where.device) for shape in shapes]
    paths = wb.dtw(costs, backend=where.backend, config=SMALL)
    assert [path.shape[1] == 0 for path in paths] == [0 in shape for shape in shapes]
    assert [path.tolist() for path in paths] == [wb.dtw(cost.cpu(), backend="torch").tolist() for cost in costs]
    for shape in ((3, 4, 8), (3, 4, 7), (2, 0, 7), (0, 4, 7)):
        stack = torch.randn(shape, device=where.device)
        found = wb.dtw(stack, backend=where.backend)
        assert [path.tolist() for path in found] == [wb.dtw(cost.cpu(), backend="torch").tolist() for cost in stack]
    assert wb.dtw([], backend=where.backend) == []


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("place", [(0, 0), (0, 6), (33, 0), (20, 3), (33, 6)], ids=str)
def test_nan_is_an_error_that_says_where(where, value, place):
    cost = torch.randn(34, 7, device=where.device)
    cost[place] = value
    with pytest.raises(ValueError, match=rf"cost\[1, {place[0]}, {place[1]}\] is {value}"):
        wb.dtw([cost[1:3, 1:3], cost], backend=where.backend, config=SMALL)


def test_views_and_gradients_are_read_and_left_alone(where):
    cost = torch.randn(9, 12, device=where.device)
    before = cost.clone()
    for view in (cost.T, cost[1:, 1:], cost.view(-1)[1:97].view(8, 12), cost[0].expand(3, -1), torch._neg_view(cost)):
        assert torch.equal(path_of(view, where), wb.dtw(view.cpu().clone(), backend="torch"))
    assert torch.equal(path_of(cost.requires_grad_(), where), path_of(before, where))
    assert torch.equal(cost, before)


@pytest.mark.backends("triton", "numba")
@pytest.mark.parametrize("key", CONFIG_SPACE)
def test_no_config_changes_the_path(where, key):
    cost = torch.randint(3, (67, 9) if INTERPRETING else (531, 301)).float()
    for value in CONFIG_SPACE[key][: 2 if INTERPRETING else None]:
        assert torch.equal(path_of(cost, where, SMALL | {key: value}), wb.dtw(cost, backend="torch"))
