"""Differentiable ODE solvers, for neural ODEs that `factored` and the curvature statistics can see into."""

from robustlr.ode._solve import solve

__all__ = ["solve"]
