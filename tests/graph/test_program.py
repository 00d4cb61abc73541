"""The code that fx generates for a graph passes on every kind of argument as it is."""

import enum
import fractions
import gc
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from workbench.graph.ir import Graph, Rewriter, map_leaves
from workbench.graph.passes.constant_folding import fold_constants
from workbench.graph.program import Program


class Pair(NamedTuple):
    first: object
    second: object


class Colour(enum.Enum):
    RED = 1


X = object()  # stands for the graph's input
ODD = [X, X, X, None, ..., np.float32(2), 1j, fractions.Fraction(1, 3), Colour.RED, float("inf"), '"); exit("']
ODD += [torch.device("cpu"), torch.channels_last, -0.0, 1e-320, float("nan"), -float("inf"), "\n# COUNTER: 1"]
ARGUMENTS = st.recursive(
    st.sampled_from(ODD),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.sampled_from(["a-b", (1, 2), Colour.RED]), inner, max_size=2),
        st.builds(Pair, inner, inner),
        st.builds(slice, inner, inner),
    ),
    max_leaves=8,
)


@given(ARGUMENTS)
def test_any_argument_arrives_with_its_value_and_its_types(argument):
    x = (graph := Graph()).input("x")
    with_node, expected = (map_leaves(lambda leaf, new=new: new if leaf is X else leaf, argument) for new in (x, 7))
    call = graph.call(lambda *args, **kwargs: (args, kwargs), with_node)
    call.update_kwarg("key", with_node)
    (found,) = Program(graph.finish([call]))([7])
    assert repr(found) == repr(((expected,), {"key": expected}))


def test_dead_code_goes_unless_it_is_required():
    calls, x = [], (graph := Graph()).input("x")
    graph.call(calls.append, "dead")
    graph.call(calls.append, "required", required=True)
    assert (Program(graph.finish([x]))([1]), calls) == ([1], ["required"])


def test_a_value_is_freed_after_its_last_use():
    references, x = [], (graph := Graph()).input("x")
    y = graph.call(lambda x: references.append(weakref.ref(y := x + 1)) or y, x)
    freed = graph.call(lambda z: references[0]() is None, graph.call(torch.neg, y))
    assert Program(graph.finish([freed]))([torch.ones(1)]) == [True]


def test_graphs_derived_from_a_folded_one_follow_its_prepared_weights():
    weight, x = torch.ones(2), (graph := Graph()).input("x")
    doubled = graph.call(torch.mul, graph.constant(weight), 2)
    folded, prepare = fold_constants(graph.finish([graph.call(torch.add, x, doubled)]))
    rewriter = Rewriter(folded)
    program = Program(rewriter.finish([rewriter.copy(*folded.calls)]))
    prepare()
    weight.fill_(5)
    assert (len(folded.calls), program([1])[0].tolist()) == (1, [3, 3])
    prepare()
    assert program([1])[0].tolist() == [11, 11]


@pytest.fixture
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collector")
def test_the_cycles_of_an_fx_graph_keep_no_tensor():
    reference, graph = weakref.ref(weight := torch.ones(2)), Graph()
    program = Program(graph.finish([graph.call(torch.neg, graph.constant(weight))]))
    assert program([])[0].tolist() == [-1, -1]
    del weight, graph, program
    assert reference() is None
