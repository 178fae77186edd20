import numpy as np
import pytest

from raydebias.report.scorecard import describe_scores


@pytest.mark.parametrize(
    ("right", "count", "interval"), [(81, 263, [0.2553, 0.3662]), (0, 20, [0, 0.1611]), (20, 20, [0.8389, 1])]
)
def test_the_interval_is_wilsons(right, count, interval):
    predictions = np.where(np.arange(count) < right, 0, 1)
    card = describe_scores(np.zeros(count, int), predictions, np.full(count, -1), ["cat", "dog"], [])
    assert card["interval"] == pytest.approx(interval, abs=1e-4)
