"""Lets `flax.serialization` write and read factors. As in `training.restore`, shapes come from the stored arrays."""

import dataclasses

from flax import serialization

from robustlr.weights import LowRank, Tucker

for kind in (LowRank, Tucker):
    serialization.register_serialization_state(
        kind,
        lambda weight: {"U": weight.U, "S": weight.S, "V": weight.V},
        lambda weight, arrays: dataclasses.replace(weight, **arrays),
    )
