"""Differentiable ODE solvers, for neural ODEs that `factored` and the curvature statistics can see into."""

from robustlr.ode._adaptive import out_of_steps
from robustlr.ode._solve import SOLVERS, check_solver, is_fixed, solve

__all__ = ["solve"]
