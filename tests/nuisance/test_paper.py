"""Tests of the nuisance models that `paper_recipe` returns."""

import jax
import pytest

import jaxpolicy as jp

KEY = jax.random.key(0)


@pytest.mark.slow
def test_paper_recipe_reproduces_published_biases():
    data = jp.designs.gaussian_dose(KEY, 1800)
    scores = jp.dose_scores(KEY, data.x, data.w, data.y, **jp.paper_recipe("quadratic"))
    # One replication has a standard deviation of about 0.01.
    for method, published_bias in ("regression", -0.04), ("weighting", -0.052):
        error = jp.average_effect(scores, method=method).value - data.average_derivative
        assert float(error) == pytest.approx(published_bias, abs=0.03)
    assert float(jp.average_effect(scores).value - data.average_derivative) > -0.04


def test_doses_outside_bin_limits_raise_error():
    data = jp.designs.gaussian_dose(KEY, 200)
    with pytest.raises(ValueError, match="in its range"):
        jp.dose_scores(KEY, data.x[:, :2], data.w + 100, data.y, **jp.paper_recipe())
