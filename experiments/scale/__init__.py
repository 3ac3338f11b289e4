"""Deep and large transformers: compile time, a small language model, and a large one compiled for many devices."""
