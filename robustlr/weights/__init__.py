"""Structured weights, and the rewriter that runs unchanged models on them.

The public names are exported by `robustlr` itself.
"""

from robustlr.weights._adapt import adapt, kaiming, orthonormal, pissa
from robustlr.weights._adapters import DoRA, LoRA, adapter_dropout, adapters_in, as_base, base_matrix
from robustlr.weights._bfloat16 import rounded
from robustlr.weights._calibration import (
    calibration_inputs,
    capped,
    check_finite_inputs,
    effective_count,
    row_weights,
    warn_of_nonfinite,
    weighted,
)
from robustlr.weights._choices import check_dense, check_kernels, choose
from robustlr.weights._factored import factored
from robustlr.weights._inference_form import Folded, fold, folded_costs
from robustlr.weights._initialize import initialize
from robustlr.weights._layers import Layer, Rank, Where, describe, layers, plan
from robustlr.weights._layout import Layout
from robustlr.weights._loop_bodies import Body, driven
from robustlr.weights._lowrank import (
    Factors,
    LowRank,
    Ranks,
    Tucker,
    active_ranks,
    assemble,
    cores_of,
    count_parameters,
    default_min_rank,
    factors_in,
    freeze_bases,
    layout_of,
    placed_as,
    split_bases,
    stored_factors,
    with_capacity,
)
from robustlr.weights._merge import merge_adapters
from robustlr.weights._rewriter import intercept
from robustlr.weights._scans import scan_counts
from robustlr.weights._site import Site
from robustlr.weights._structured import Stacked, Structured, apart, densify, is_structured, joined, sliced, stands_in
from robustlr.weights._trainable import Leaves, combine, plain_leaves, trainable
from robustlr.weights._usages import Costs, Usage, kernels, survey, unstack
from robustlr.weights._work import multiply_adds, other_work
