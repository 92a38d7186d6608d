"""The default conditional mean model when no derivative is needed: a series plus boosted trees."""

import dataclasses
from typing import ClassVar

from jaxpolicy.backend.arrays import Array, Key, xp
from jaxpolicy.backend.host import dispatch_on_backend, is_true_or_traced, stop_gradient
from jaxpolicy.core.folds import assign_folds
from jaxpolicy.core.moments import compute_mean_and_scale, rescale_to_effective_size
from jaxpolicy.core.pytree import config, pytree, static_field
from jaxpolicy.nuisance.inputs import prepend_dose
from jaxpolicy.nuisance.outcome import FittedOutcome, fit_inverse_link, fit_outcome_series
from jaxpolicy.nuisance.training_rows import (
    DEFAULT_SUBSAMPLE_THRESHOLD,
    validate_subsample_threshold,
)
from jaxpolicy.regression.boosting import BoostedTrees, fit_boosted_trees
from jaxpolicy.regression.series import Series

_VALIDATION_FOLD_COUNT = 4  # one of these folds is held out for early stopping


@pytree
class StackedPredictor:
    """A linear predictor that is the sum of `series` and `trees`."""

    series: Series
    series_moments: tuple[Array, Array]  # the mean and scale of the series on the training rows
    trees: BoostedTrees | None
    takes_rows: ClassVar[bool] = True

    def compute_tree_features(self, inputs: Array, series_value: Array) -> Array:
        """Return standardized `inputs` and `series_value`, so that trees can split on either."""
        # The features are only binned, so they need no gradient.
        predictor, inputs, series_value = stop_gradient((self, inputs, series_value))
        mean, scale = predictor.series_moments
        standardized_value = (series_value - mean) / scale
        standardized_inputs = predictor.series.smooth_basis.transform(inputs)
        return xp.concatenate([standardized_inputs.T, standardized_value[None]]).T

    def __call__(self, inputs: Array) -> Array:
        assert self.trees is not None
        series_value = self.series(inputs)
        if not is_true_or_traced(self.trees.tree_count > 0):
            return series_value
        return series_value + self.trees(self.compute_tree_features(inputs, series_value))


@config
class Stacked:
    """A model of E[y | x, w] that adds gradient-boosted trees to the fit of `SeriesOutcome`.

    Early stopping on held-out rows selects the number of trees, which may be zero.

    Attributes:
        subsample_above: The number of training rows above which the model is fit on a subsample.
            With None, it is always fit on all rows.
    """

    subsample_above: int | None = static_field(default=DEFAULT_SUBSAMPLE_THRESHOLD)
    shift_invariant: ClassVar[bool] = True
    wants_indicator: ClassVar[bool] = True
    has_no_derivative: ClassVar[bool] = True
    takes_numpy: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_subsample_threshold(self.subsample_above)

    @dispatch_on_backend
    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> FittedOutcome:
        inputs, (inverse_link, target) = prepend_dose(x, w), fit_inverse_link(y, weights)
        family = inverse_link.family
        series, series_value = fit_outcome_series(inputs, target, weights, clusters, family)
        predictor = StackedPredictor(series, compute_mean_and_scale(series_value, weights), None)
        trees = fit_boosted_trees(
            predictor.compute_tree_features(inputs, series_value),
            target,
            series_value,
            rescale_to_effective_size(weights) / series.design_effect,
            assign_folds(key, weights, clusters, _VALIDATION_FOLD_COUNT) == 0,
            family,
        )
        return FittedOutcome(dataclasses.replace(predictor, trees=trees), inverse_link)
