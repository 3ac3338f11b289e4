"""Robust feature learning: the authors' five arms beside the floor, and what the two-phase fit gains."""
