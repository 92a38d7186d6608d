"""The association of each covariate with the treatment, before and after weighting."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from jaxpolicy.analyses.analysis import Analysis
from jaxpolicy.core.pages import Tabular
from jaxpolicy.data.columns import Frame
from jaxpolicy.data.variables import Variable
from jaxpolicy.regression.fixed_effects import standardize_columns

_MAX_LABEL_COUNT = 12


class Imbalance(NamedTuple):
    covariate: str
    action: Any  # the action compared with the baseline, or None if there is only one comparison
    before: float
    after: float


@dataclasses.dataclass(frozen=True)
class CovariateBalance(Tabular):
    """The imbalance of each covariate, before and after weighting by the Riesz representer.

    `before` is computed on all rows, and `after` on the rows with support. For discrete actions,
    imbalance is a standardized mean difference. For a dose, it is a correlation: with the dose
    before, and with the Riesz representer after. An instrument, if any, replaces the treatment.
    """

    measure_name: str
    rows: tuple[Imbalance, ...]

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> Self:
        study, dataset, scores = analysis.study, analysis.dataset, analysis.scores
        assigned, weights = dataset.assigned, np.asarray(scores.weights, float)
        riesz, arms, treatment = (
            np.asarray(scores.riesz, float),
            study.assigned_arms,
            study.treatment,
        )
        has_multiple_contrasts = study.instrument is None and not treatment.is_per_unit
        has_multiple_contrasts &= len(treatment.actions) > 2
        contrasts = []
        for action in range(1, len(treatment.actions) if has_multiple_contrasts else 2):
            g = -riesz[:, action] if treatment.actions[action] == "lower" else riesz[:, action]
            if arms:
                arm_weights = [dataset.weights * (assigned == arm) for arm in (action, 0)]
                g = g * np.sign(weights @ (g * (assigned == action)))
                contrast = (
                    arm_weights[0] / arm_weights[0].sum() - arm_weights[1] / arm_weights[1].sum(),
                    _compute_difference_weights(g, weights),
                )
            else:
                contrast = (
                    _compute_correlation_weights(assigned, dataset.weights),
                    _compute_correlation_weights(g, weights),
                )
            contrasts.append(
                (treatment.actions[action] if has_multiple_contrasts else None, *contrast)
            )
        rows = (
            Imbalance(name, action, float(before @ values), float(after @ values))
            for variable in analysis.specification.covariates
            for name, values in _iterate_standardized_columns(
                variable, analysis.dataset.frame, dataset.weights > 0
            )
            for action, before, after in contrasts
        )
        name = study.assigned_name
        statistic = "standardised difference by" if arms else "correlation with"
        return cls(f"{statistic} {name}", tuple(rows))

    def records(self) -> list[dict[str, Any]]:
        return [row._asdict() for row in self.rows]


def _compute_difference_weights(g: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the row weights that give the mean where `g` > 0 minus the mean where `g` < 0."""
    positive, negative = weights * g.clip(0), weights * (-g).clip(0)
    return positive / positive.sum() - negative / negative.sum()


def _compute_correlation_weights(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the row weights that give a standardized column's correlation with `values`."""
    normalized_weights = weights / weights.sum()
    centered = values - normalized_weights @ values
    return normalized_weights * centered / np.sqrt(normalized_weights @ centered**2)


def _iterate_standardized_columns(
    variable: Variable, frame: Frame, is_active: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the named, standardized columns of `variable`: one per frequent label, if any."""
    values, name = variable.encode(frame), str(variable.name)
    is_missing, columns = np.isnan(values), {name: values}
    if variable.labels:
        counts = np.bincount(values[~is_missing].astype(int), minlength=len(variable.labels))
        frequent_codes = np.sort(np.argsort(-counts, kind="stable")[:_MAX_LABEL_COUNT])[
            len(counts) == 2 :
        ]
        columns = {f"{name} is {variable.labels[k]!r}": 1.0 * (values == k) for k in frequent_codes}
    if variable.has_missing:
        columns[f"{name} is missing"] = 1.0 * is_missing
    for label, column in columns.items():
        yield label, standardize_columns(np.where(is_active, column, np.nan)[:, None]).sum(axis=1)
