import types

import pytest

from robustlr.training import compressing
from robustlr.training._compress import _shipped


@pytest.mark.parametrize(("seconds", "most"), [(0.001, 1.0), (0.3, 5.0), (4.0, 25.0)])
def test_a_latency_leaves_out_cold_calls_and_a_slow_model_is_called_seldom(seconds, most, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, last=None, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_shipped, "time", clock)

    def model(cost):
        def apply(x):
            clock.now += cost + 0.001 * (clock.last != cost)
            clock.last = cost

        return types.SimpleNamespace(apply=apply)

    found = compressing.milliseconds([model(seconds), model(2 * seconds)], None)
    assert found == pytest.approx([1e3 * seconds, 2e3 * seconds], rel=0.01) and clock.now < most
