"""The Gaussian process and the acquisition functions, against their textbook forms."""

import numpy as np
import pytest
from scipy.stats import norm

from trialyard.search.acquisition import log_expected_improvement
from trialyard.search.constants import WITH_CURVES
from trialyard.search.gaussian_process import END, GaussianProcess, Inputs
from trialyard.search.surrogate import warp

RNG = np.random.default_rng(0)
POINTS, TRIALS = RNG.random((8, 4)), np.arange(24) % 8
INPUTS, Y = Inputs(POINTS[TRIALS], TRIALS, RNG.permutation(END + 1)[:24]), RNG.normal(size=24)


def fitted(count=24, steps=0):
    gp = GaussianProcess(np.array([0, 1, 1, 2]), WITH_CURVES)
    gp.fit(Inputs(*(column[:count] for column in INPUTS)), Y[:count], steps)
    return gp


def test_the_gradient_is_that_of_the_posterior():
    gp = fitted(steps=3)
    gradient, theta = gp.log_posterior_gradient(Y), gp.theta

    def log_posterior(at):
        gp.theta = at
        gp.fit(INPUTS, Y, steps=0)
        prior = ((at - gp._prior_mean) / gp._prior_deviation) ** 2
        return np.log(np.diag(gp.L_inv)).sum() - (Y @ gp.alpha + prior.sum()) / 2

    nudges = 1e-5 * np.eye(len(theta))
    measured = [(log_posterior(theta + d) - log_posterior(theta - d)) / 2e-5 for d in nudges]
    assert gradient == pytest.approx(measured, rel=1e-4, abs=1e-4)


def test_extending_a_fit_equals_fitting_everything():
    gp = fitted(count=20)
    gp.extend(Inputs(*(column[20:] for column in INPUTS)))
    gp.set_targets(Y)
    assert gp.alpha == pytest.approx(fitted().alpha)


def test_a_report_moves_the_expected_result_as_far_as_was_foreseen():
    gp, trial = fitted(), (POINTS[:1], np.array([0]))
    (before,), ((change, _),) = gp.look_ahead(*trial, np.array([[12, END]]))
    gp.extend(Inputs(*trial, np.array([12])))
    deviation = 1 / gp.L_inv[-1, -1]
    expected_report = -deviation * gp.L_inv[-1, :-1] @ Y
    gp.set_targets(np.append(Y, expected_report + deviation))
    assert abs(gp.look_ahead(*trial, np.array([[END]]))[0] - before) == pytest.approx(change)


def test_expected_improvement_has_its_closed_form_and_keeps_its_order_far_out():
    z = np.linspace(-5, 5, 21)
    expected = np.log(2 * (z * norm.cdf(z) + norm.pdf(z)))
    assert log_expected_improvement(1 + 2 * z, np.full(21, 2), best=1) == pytest.approx(expected)
    assert (np.diff(log_expected_improvement(-np.logspace(1, 3), np.ones(50), best=0)) < 0).all()


@pytest.mark.parametrize("extreme", [1e308, 1e-308, 1])
def test_warping_keeps_the_order_of_any_scores(extreme):
    targets = warp(np.array([-np.inf, -extreme, 0, extreme / 3, extreme / 2, extreme]), WITH_CURVES)
    assert (np.diff(targets) > 0).all()
    assert np.abs(targets).max() < 3
