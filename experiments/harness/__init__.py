"""What the experiments share. To add a study, start from `studies` and `trials`; to add a benchmark, from `timing`.

Each worker of a benchmark imports its script again, and its peak memory is reported. So the modules that such a
script needs load neither JAX nor Matplotlib until they are called.
"""
