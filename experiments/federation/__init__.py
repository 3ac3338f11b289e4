"""Real sites on one machine: a demonstration, their speed and traffic, and what kills do to them."""
