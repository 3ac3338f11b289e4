import pytest

from robustlr.reports import epoch_summary, summary
from tests.reports import examples


def test_a_regression_summary_has_its_metrics_and_its_size():
    report, _ = examples.regression({"R²": 0.4721, "RMSE": 54.23})
    assert summary(report).splitlines() == [
        "Test           R² 0.472, RMSE 54.2 on 88 examples",
        "Parameters     40 of 80 (50.0% removed)",
        "Multiply-adds  40 of 80",
    ]


@pytest.mark.parametrize(
    ("value", "written"),
    [(None, "undefined"), (0.0, "0"), (-0.01234, "-0.0123"), (999.7, "1,000"), (54321.4, "54,321")],
)
def test_a_metric_is_readable_at_any_size(value, written):
    report, _ = examples.regression({"Score": value})
    assert summary(report).startswith(f"Test           Score {written} on 88 examples\n")


def test_an_epoch_shows_its_validation_accuracy_or_else_its_validation_loss():
    classified, regressed = examples.classification()[1][0], examples.regression({})[1][0]
    start = "Epoch 1/2: loss 1.0000, ranks 2 to 2, 40 parameters"
    assert epoch_summary(classified, 2) == f"{start}, validation 80.0% (1.5 s)"
    assert epoch_summary(regressed, 2) == f"{start}, validation loss 1.2500 (1.5 s)"
    assert epoch_summary(regressed | {"validation_loss": None}, 2) == f"{start} (1.5 s)"
