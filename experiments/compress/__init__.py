"""`compress` beside its controls."""
