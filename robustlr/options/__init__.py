"""The options of the drivers, each declared once in a typed group."""

from robustlr.options._fields import (
    EARLIER_RUNS,
    LARGEST_SEED,
    MOST_COUNT,
    MOST_INNER_STEPS,
    MOST_RADII,
    MOST_STEPS,
    PRIVATE_ONLY,
    PrivacyOptions,
    Unchosen,
    check_fields,
    filled,
    flag,
    option,
    private_defaults,
    refuse,
)
