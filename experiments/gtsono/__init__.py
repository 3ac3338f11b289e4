"""GTSONO beside first- and second-order optimizers: accuracy under attack, and step times."""
