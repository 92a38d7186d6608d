"""A discrete treatment, whose actions are the labels of a column."""

import dataclasses
import re
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np

from jaxpolicy.core.checks import Checks
from jaxpolicy.crossfit.estimand import Estimand
from jaxpolicy.data.columns import Frame, format_label
from jaxpolicy.data.treatment import Treatment
from jaxpolicy.data.variables import check_distinct_labels, parse_number
from jaxpolicy.estimands.actions import Actions
from jaxpolicy.estimands.instrument import Instrument

_BASELINE_LABELS = "control", "placebo", "baseline", "untreated", "none", "no", "false", "off"
_BASELINE_PREFIX_PATTERN = re.compile(
    r"(no|not|non|without|control|placebo|hold.?out|usual|standard)(\b|_)"
)


@dataclasses.dataclass(frozen=True)
class Arms(Treatment):
    """A treatment or instrument whose distinct values are separate actions.

    Attributes:
        role: The column's role as error messages name it, such as "The treatment".
        name: The name of the column.
        actions: The distinct values, with the baseline first.
        is_baseline_ambiguous: Whether the baseline was neither given nor evident from the labels.
    """

    role: str
    name: Hashable
    actions: tuple[Any, ...]
    is_baseline_ambiguous: bool = dataclasses.field(default=False, compare=False)
    kind: ClassVar[str] = "actions"
    verb: ClassVar[str] = "choosing"

    @classmethod
    def from_column(cls, role: str, frame: Frame, name: Hashable, baseline: Any = None) -> "Arms":
        """Infer the actions from column `name` of `frame`, with `baseline` first if it is given."""
        column = frame.read_categorical(name)
        used_labels = sorted(column.list_used_labels(), key=_get_sort_key)
        ordered = [label for label in frame.get_declared_order(name) if label in used_labels]
        labels = ordered or used_labels
        check_distinct_labels(name, labels)
        if len(labels) < 2:
            raise ValueError(f"{role} {name!r} is constant. It needs at least two distinct values.")
        originals = dict(zip(column.labels, column.original_values, strict=True))
        actions = [originals[label] for label in labels]
        if baseline is not None:
            if baseline not in actions:
                raise ValueError(f"baseline is {baseline!r}, but the actions are {actions}.")
            actions.insert(0, actions.pop(actions.index(baseline)))
        # A Polars Enum is always ordered, so an alphabetical order is not taken as intentional.
        is_ordered = bool(ordered) and not (frame.library.is_polars() and labels == sorted(labels))
        is_baseline_ambiguous = baseline is None and not _starts_with_baseline(labels, is_ordered)
        return cls(role, name, tuple(actions), is_baseline_ambiguous)

    def require_baseline(self, option: str) -> None:
        if self.is_baseline_ambiguous:
            raise ValueError(
                f"{option} applies to every action but the baseline, and the baseline of "
                f"{self.name!r} is ambiguous. Pass baseline= as one of {list(self.actions)}."
            )

    def read_values(self, frame: Frame, is_active: np.ndarray) -> np.ndarray:
        """Return each row's index into `actions`. An unseen value raises ValueError."""
        column = frame.read_categorical(self.name)
        codes = (
            Checks()
            .require_finite(f"{self.role} {self.name!r}", column.values, is_active)
            .astype(int)
        )
        index_by_label = {format_label(action): i for i, action in enumerate(self.actions)}
        for label, value in zip(column.labels, column.original_values, strict=True):
            if value in self.actions:  # equal values match, such as True and 1
                index_by_label[label] = self.actions.index(value)
        for code in np.unique(codes[is_active]):
            if column.labels[code] not in index_by_label:
                raise ValueError(
                    f"{self.role} {self.name!r} has the value {column.original_values[code]!r}, "
                    f"which is not among the training actions: {list(self.actions)}."
                )
        return np.array([index_by_label.get(label, 0) for label in column.labels])[codes]

    def describe_action(self, action: int) -> str:
        return f"{self.name} = {self.actions[action]!r}"

    def format_effect_title(self, outcome: Hashable) -> str:
        return f"Average effect on {outcome}, against the baseline {self.describe_action(0)}"

    def get_summary_columns(self, w: np.ndarray) -> dict[Any, np.ndarray]:
        return {action: w == index for index, action in enumerate(self.actions)}

    def create_estimand(self, has_instrument: bool, models: dict[str, Any]) -> Estimand:
        if not has_instrument:
            names = tuple(map(self.describe_action, range(len(self.actions))))
            return Actions(len(names), names=names, **models)
        if len(self.actions) > 2:
            raise ValueError(
                f"An instrument needs a treatment with two values, or a dose, but {self.name!r} "
                f"has {len(self.actions)} actions."
            )
        return Instrument(**models)


def _get_sort_key(label: str) -> tuple[int, float, str]:
    """Return a key that sorts baseline labels first, then numbers by value, then other text."""
    number = parse_number(label)
    return -_score_baseline_label(label), np.inf if number is None else float(number), label


def _score_baseline_label(label: str) -> int:
    """Return 2 if `label` is a standard name for a baseline, 1 if it starts like one, else 0."""
    normalized = label.strip().casefold()
    if normalized in _BASELINE_LABELS:
        return 2
    return int(bool(_BASELINE_PREFIX_PATTERN.match(normalized)))


def _starts_with_baseline(labels: list[str], is_declared: bool) -> bool:
    """Return whether the first of `labels` is unambiguously the baseline.

    `is_declared` says that their order is the column's own. Consecutive codes such as 1, 2 and 3 do
    not identify a baseline unless they start at zero.
    """
    (first, *others), numbers = map(_score_baseline_label, labels), [*map(parse_number, labels)]
    if 2 in others or 0 in numbers[1:]:
        return False
    if is_declared or first == 2:
        return first >= max(others)
    first_number = numbers[0]
    if first_number is None or None in numbers:
        return False
    return first_number == 0 or numbers != [first_number + step for step in range(len(numbers))]
