"""The driver of `robustlr federate`."""
