"""A run's figures as words, plots and pages."""

from robustlr.reports._comparison_page import ComparedRun, comparison_page, comparison_summary, is_comparison_page
from robustlr.reports._federation_page import federation_page, federation_summary
from robustlr.reports._pictures import MOST_PICTURES, pictures
from robustlr.reports._training_page import training_page
from robustlr.reports._wording import (
    ATTACK_NAMES,
    NORM_NAMES,
    attack_label,
    budget,
    csv_cell,
    duration,
    epoch_summary,
    interval,
    monitor_attack,
    radius,
    robust_figure,
    stage_name,
    step_status,
    summary,
    threat,
    truncation_cost,
)
