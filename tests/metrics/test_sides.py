from math import log, sqrt

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from scipy.stats import norm

from pyzsl.metrics.sides import CLEAR_SEPARATION, crowding, fit_separation, fit_sharpness


def test_separation_of_two_classes_is_that_of_a_forced_choice():
    hit = np.arange(10) < 8
    assert fit_separation(hit, 2) == pytest.approx(sqrt(2) * norm.ppf(0.8), abs=1e-4)


def test_a_clear_side_gives_up_the_ratio_of_its_priors():
    assert crowding(10, 40, CLEAR_SEPARATION) == pytest.approx(log(4))
    assert crowding(40, 10, CLEAR_SEPARATION) == pytest.approx(-log(4))


def test_a_side_that_errs_gets_some_of_that_back():
    accuracy = norm.cdf(2 / sqrt(2))  # of two classes at d' = 2; one class is always right
    assert crowding(1, 2, 2.0) == pytest.approx(log(2) + 2 * log(accuracy), abs=1e-4)
    assert crowding(1, 2, 0.0) == 0  # and never more than all


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 1, 0]], ids=["all right", "one wrong"])
def test_sharpness_is_the_mode_of_its_posterior(labels):
    logits, usual = np.array([[0, -1, -3], [2, 1.5, 0], [0, -2, -2]]), 3.0

    def cost(log_factor):
        likelihood = log_softmax(usual * np.exp(log_factor) * logits, 1)[range(3), labels].sum()
        return -likelihood - norm.logpdf(log_factor, scale=1.5)

    found = fit_sharpness(logits, np.tile(np.arange(3), (3, 1)), np.array(labels), usual)
    assert found == pytest.approx(usual * np.exp(minimize_scalar(cost).x), rel=1e-4)
