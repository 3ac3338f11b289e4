"""Turns trained kernels into factors: statistics from data, whitened directions, and the choice of ranks.

The public names are exported by `robustlr` itself.
"""

from robustlr.compression._analysis import Analysis, analyse
from robustlr.compression._batches import Batch
from robustlr.compression._compress import candidates, compress
from robustlr.compression._factorize import factorize
from robustlr.compression._ranks import Budget
from robustlr.compression._signals import Signal
