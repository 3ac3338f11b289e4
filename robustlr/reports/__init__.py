"""A run's figures as words, plots and pages."""

from robustlr.reports._comparison import ComparedRun, comparison_summary
from robustlr.reports._compression import compression_summary, likeness_status, recovery_status
from robustlr.reports._csv import csv_cell
from robustlr.reports._findings import robust_figure
from robustlr.reports._notation import (
    ATTACK_NAMES,
    NORM_NAMES,
    attack_label,
    budget,
    duration,
    interval,
    radius,
    stage_name,
    threat,
)
from robustlr.reports._pages import (
    comparison_page,
    compression_page,
    federation_page,
    is_comparison_page,
    training_page,
)
from robustlr.reports._pictures import MOST_PICTURES, pictures
from robustlr.reports._sites import site_summary, sites_lines
from robustlr.reports._summaries import epoch_summary, federation_summary, step_status, summary, truncation_cost
