"""Result types for the overlap (positivity) and instrument strength diagnostics."""

from jaxpolicy.backend.arrays import Array
from jaxpolicy.core.pytree import pytree


@pytree
class Overlap:
    """Overlap statistics, each of shape (arms,), over the rows that have support for every arm.

    Attributes:
        share: The weighted fraction of the rows that are in the arm.
        least_propensity: The arm's minimum propensity over the rows.
        effective_rows: Kish's effective size of the arm under inverse propensity weighting.
        unmatched: The weighted fraction of the rows whose propensity for the arm is low,
            and lower than that of every row in the arm.
    """

    share: Array
    least_propensity: Array
    effective_rows: Array
    unmatched: Array


@pytree
class Strength:
    """First-stage statistics that measure the strength of an instrument.

    Attributes:
        compliance: The mean effect on the treatment of a unit increase in the instrument.
        f_statistic: The squared ratio of the first-stage estimate to its standard error.
        unmoved: The weighted fraction of the rows whose compliance is near zero.
    """

    compliance: Array
    f_statistic: Array
    unmoved: Array


@pytree
class Support:
    """The identification diagnostics that `Scores.support` holds.

    Attributes:
        overlap: The overlap of the actions or of a binary instrument; NaN for a continuous one.
        propensities: The propensities of all scored rows, (rows, arms). Indexing `Scores` does not
            subset them.
        strength: The strength of the instrument, or None without one.
    """

    overlap: Overlap
    propensities: Array
    strength: Strength | None = None
