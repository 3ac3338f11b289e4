"""Steps built from shapes alone, for devices that need not be there."""
