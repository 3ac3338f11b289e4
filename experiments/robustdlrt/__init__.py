"""The tables of RobustDLRT's paper."""
