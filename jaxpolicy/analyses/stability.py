"""The bootstrap variability of a learned tree."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from jaxpolicy.analyses.analysis import Analysis
from jaxpolicy.backend.progress import create_progress_bar
from jaxpolicy.core.pages import Tabular
from jaxpolicy.deploy.rules import Split, walk_rule
from jaxpolicy.inference.bands import draw_bootstrap_weights


@dataclasses.dataclass(frozen=True)
class TreeStability(Tabular):
    """A summary of trees refit to resampled rows or clusters, with the scores held fixed.

    Attributes:
        agreement: For each resample, the fraction of rows that keep the policy's action.
        by_row: For each row, the fraction of resamples that assign it the policy's action.
        used: For each feature, the fraction of resamples whose tree splits on it.
        first: For each feature, the fraction of resamples whose root splits on it.
    """

    agreement: np.ndarray
    by_row: np.ndarray
    used: dict[Hashable, float]
    first: dict[Hashable, float]

    def records(self) -> list[dict[str, Any]]:
        return [{"feature": k, "used": v, "first": self.first[k]} for k, v in self.used.items()]

    @classmethod
    def from_analysis(cls, analysis: Analysis, resample_count: int) -> Self:
        learner, policy = analysis.learner, analysis.policy
        actions, weights = map(
            np.asarray, (policy.tree.predict(learner.features), learner.scores.weights)
        )
        split_counts, root_counts = collections.Counter[Hashable](), collections.Counter[Hashable]()
        agreement, by_row = [], np.zeros(len(actions))
        draws = draw_bootstrap_weights(learner.scores, resample_count, analysis.specification.seed)
        for bootstrap_weights in create_progress_bar(
            learner.options.progress, draws, desc="Resampling", total=resample_count
        ):
            tree, _ = learner.fit_tree(
                learner.select_rows(
                    np.where(weights > 0, bootstrap_weights / np.where(weights > 0, weights, 1), 1)
                )
            )
            agrees = np.asarray(tree.predict(learner.features)) == actions
            agreement.append(np.average(agrees, weights=weights))
            by_row += agrees
            rules = walk_rule(dataclasses.replace(policy, tree=tree).rule)
            names = [rule.variable.name for rule, _ in rules if isinstance(rule, Split)]
            split_counts.update(set(names))
            root_counts.update(names[:1])
        frequencies = (
            {feature.name: counts[feature.name] / resample_count for feature in policy.features}
            for counts in (split_counts, root_counts)
        )
        return cls(
            np.array(agreement),
            np.where(learner.sampling_weights > 0, by_row / resample_count, np.nan),
            *frequencies,
        )
