"""A model of the log hazard ratio relative to a baseline hazard, by Poisson series regression."""

from typing import ClassVar

import numpy as np

from jaxpolicy.backend.arrays import Array, Key, xp
from jaxpolicy.backend.host import dispatch_on_backend
from jaxpolicy.core.pytree import config, static_field
from jaxpolicy.nuisance.inputs import fit_input_basis, prepend_dose
from jaxpolicy.nuisance.outcome import FittedOutcome, InverseLink
from jaxpolicy.nuisance.training_rows import (
    DEFAULT_SUBSAMPLE_THRESHOLD,
    validate_subsample_threshold,
)
from jaxpolicy.regression.basis import Basis
from jaxpolicy.regression.families import LINEAR
from jaxpolicy.regression.series import fit_series

_MAX_LOG_HAZARD_RATIO = 6.0


@config
class SeriesHazard:
    """A Poisson series regression for the log hazard ratio given x and w.

    The target `y` is the cumulative baseline hazard at each row's observed time. It is positive for
    rows that had the modeled event, and negated for the others.

    Attributes:
        subsample_above: The number of training rows above which the model is fit on a subsample.
            With None, it is always fit on all rows.
    """

    subsample_above: int | None = static_field(default=DEFAULT_SUBSAMPLE_THRESHOLD)
    shift_invariant: ClassVar[bool] = True
    takes_numpy: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_subsample_threshold(self.subsample_above)

    @dispatch_on_backend
    def fit(
        self, key: Key, x: Array, w: Array, y: Array, weights: Array, clusters: Array | None = None
    ) -> FittedOutcome:
        has_event, exposure, inputs = (y > 0).astype(y.dtype), xp.abs(y), prepend_dose(x, w)

        def compute_poisson_derivatives(predictor: Array, _: Array) -> tuple[Array, Array]:
            expected = exposure * xp.exp(xp.minimum(predictor, _MAX_LOG_HAZARD_RATIO))
            return has_event - expected, expected

        martingale_residual = has_event - exposure  # the pilot fit selects the terms by this
        series, _ = fit_series(
            Basis(inputs.shape[1], has_focal_variable=True),
            fit_input_basis(inputs, weights),
            inputs,
            martingale_residual,
            weights,
            clusters,
            compute_poisson_derivatives,
            unit_dispersion=True,
        )
        identity = InverseLink(LINEAR, np.zeros((), y.dtype), np.ones((), y.dtype))
        return FittedOutcome(series, identity)
