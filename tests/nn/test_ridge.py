"""The regression that corrects a shortlist's estimates."""

import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from pyzsl.nn._ridge import _PENALTY, ridge


@pytest.mark.parametrize(("count", "features"), [(2, 3), (9, 30), (30, 4)])
def test_it_is_scikit_learns_on_the_given_points(count, features):
    points, targets = 100 + torch.randn(1, count + 3, features), 50 + torch.randn(1, count + 3)
    given = torch.randperm(count + 3)[None] < count
    points[~given], targets[~given] = torch.nan, -torch.inf
    slopes, left_out = ridge(points, targets, given)

    x, y = points[given].double().numpy(), targets[given].double().numpy()
    model = Ridge(alpha=_PENALTY * x.var(0).sum())
    assert slopes[0].numpy() == pytest.approx(model.fit(x, y).coef_, abs=1e-5)
    expected = y - cross_val_predict(model, x, y, cv=LeaveOneOut())
    assert left_out[given].numpy() == pytest.approx(expected, abs=1e-5)


def test_equal_points_and_a_single_one_have_no_slope():
    given = torch.tensor([[True, True, True], [False, True, False]])
    slopes, left_out = ridge(torch.ones(2, 3, 4), torch.tensor([[0.0, 3, 6]] * 2), given)
    assert not slopes.any()
    torch.testing.assert_close(left_out, torch.tensor([[-4.5, 0, 4.5], [0, 0, 0]]))
