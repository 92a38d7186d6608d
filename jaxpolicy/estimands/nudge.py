"""The average derivative estimand for a dose, equation (54) of Athey and Wager.

The score is dm/dw + g (y - m), with the Riesz representer g = -d/dw log f(w | x).
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.quantiles import compute_quantiles
from jaxpolicy.core.checks import Checks
from jaxpolicy.core.pytree import config
from jaxpolicy.core.status import Status
from jaxpolicy.crossfit.estimand import Assessment
from jaxpolicy.crossfit.folds import Folds
from jaxpolicy.crossfit.sample import Sample
from jaxpolicy.diagnostics.dose_support import ObservedDoses
from jaxpolicy.estimands.dose import DoseEstimand, DoseModels, require_varying_dose
from jaxpolicy.estimands.dose_actions import get_direction_signs, parse_directions
from jaxpolicy.nuisance.density import SeriesDensity
from jaxpolicy.nuisance.outcome import SeriesOutcome
from jaxpolicy.nuisance.protocols import Model
from jaxpolicy.nuisance.riesz import Balanced, FromDensity

# The limit on median(|g|) times the dose's interquartile range. At this value, the covariates leave
# about 3% of the dose's standard deviation unexplained.
_MAX_SCALED_REPRESENTER = 30


@config
class Nudge(DoseEstimand):
    """The estimand for the marginal effect per unit of dose.

    `dose_scores` documents the fields.
    """

    directions: Sequence[str] = ("raise",)
    outcome_model: Model = SeriesOutcome()
    riesz_model: Model = Balanced(FromDensity(SeriesDensity()))

    is_derivative: ClassVar[bool] = True

    @property
    def has_mirrored_actions(self) -> bool:
        return len(parse_directions(self.directions)) == 2

    def without_models(self) -> "Nudge":
        return Nudge(parse_directions(self.directions))

    def fit(self, folds: Folds, data: Sample) -> DoseModels:
        get_direction_signs(self.directions)
        require_varying_dose(data, folds.checks)
        return self.fit_models(
            folds, None, ObservedDoses.from_doses(data.w, data.weights).find_point_masses()
        )

    def predict(self, models: DoseModels, data: Sample) -> tuple[Array, ...]:
        m, slope, g, *flags = super().predict(models, data)
        signs = get_direction_signs(self.directions)
        return m, signs * slope, signs * g, *flags

    def assess(self, fitted: Any, scored: Any, data: Sample, checks: Checks) -> Assessment:
        assessment = super().assess(fitted, scored, data, checks)
        if not data.is_new:
            weights = data.weights * assessment.still_informs
            columns = xp.stack([data.w, abs(scored.weight[0, :, 0])], axis=1)
            quartiles = compute_quantiles(columns, weights, [0.25, 0.5, 0.75])
            (lower_quartile, _), (_, median_g), (upper_quartile, _) = quartiles
            is_determined = median_g * (upper_quartile - lower_quartile) > _MAX_SCALED_REPRESENTER
            is_determined &= xp.isfinite(median_g)  # A failed fit is reported as FIT_FAILED.
            checks.require(~is_determined, Status.DETERMINED_DOSE, Status.DETERMINED_DOSE.advice)
        return assessment
