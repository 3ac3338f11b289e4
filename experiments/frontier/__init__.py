"""Robust accuracy against size: the presets beside their controls."""
