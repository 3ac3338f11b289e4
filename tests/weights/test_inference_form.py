import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robustlr
from robustlr.weights._inference_form import Folded, fold
from robustlr.weights._usages import survey
from tests.helpers import assert_close, everything, normal


def folded(model, params, x, rank):
    factors = robustlr.factorize(model, params, x, rank=lambda _: rank, capacity=lambda _: rank, where=everything)
    result = fold(factors, survey(model, factors, (x,)))
    assert_close(robustlr.factored(model)(result, x), model(robustlr.densify(factors), x))
    assert_close(robustlr.densify(result), robustlr.densify(factors))
    assert size(result) <= size(factors)
    return result["w"]


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@given(st.sampled_from([1, 3, 4, 6]))
def test_a_tied_matrix_becomes_two_factors_or_one_if_that_is_smaller(rank):
    weight = folded(lambda p, x: jax.nn.relu(x @ p["w"]) @ p["w"].T, {"w": normal(6, 10)}, normal(2, 6), rank)
    assert size(weight) == min(16 * rank, 60)


@pytest.mark.parametrize(
    ("rank", "kept"), [((3, 4), (True, True)), ((8, 4), (False, True)), ((3, 12), (True, False)), ((8, 12), None)]
)
def test_a_convolution_keeps_only_the_bases_that_pay(rank, kept):
    def model(p, x):
        return jax.lax.conv_general_dilated(x, p["w"], (2, 1), "SAME", dimension_numbers=("NCHW", "OIHW", "NCHW"))

    weight = folded(model, {"w": normal(12, 8, 3, 3)}, normal(2, 8, 5, 6), rank)
    assert ((weight.first is not None, weight.last is not None) if isinstance(weight, Folded) else None) == kept
