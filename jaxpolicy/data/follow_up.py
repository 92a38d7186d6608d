"""The specification of a right-censored time-to-event outcome."""

import dataclasses
import datetime
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxpolicy.core.checks import Checks
from jaxpolicy.core.status import Status
from jaxpolicy.data.columns import Frame, Kind

_DAY = datetime.timedelta(days=1)


@dataclasses.dataclass(frozen=True)
class FollowUp:
    """The event column and the horizon of a censored outcome. Durations are converted to days.

    Attributes:
        event: The name of the column that says whether the event was observed.
        horizon: The number or duration at which time is truncated.
        survival: "mean" for the restricted mean survival time, or "chance" for the probability of
            survival past `horizon`.
    """

    event: Hashable
    horizon: Any
    survival: str

    def __post_init__(self) -> None:
        if isinstance(self.horizon, np.timedelta64):
            object.__setattr__(self, "horizon", self.horizon.astype("timedelta64[us]").item())
        if self.event is None or not isinstance(self.horizon, numbers.Real | datetime.timedelta):
            raise ValueError(
                "A censored outcome needs both event=, the column that says whether the event was "
                "observed, and horizon=, the number or duration at which time is truncated."
            )
        if not 0 < self.horizon_time < np.inf:
            raise ValueError(f"horizon must be positive and finite, not {self.horizon!r}.")

    @property
    def has_durations(self) -> bool:
        return isinstance(self.horizon, datetime.timedelta)

    @property
    def horizon_time(self) -> float:
        """The horizon as a float, in days if it is a duration."""
        return self.horizon / _DAY if self.has_durations else float(self.horizon)

    def format_time(self, time: float) -> str:
        """Return `time` as text, with its unit if the times are durations."""
        return f"{time:,.10g}" + " days" * self.has_durations

    def describe_outcome(self, outcome: Hashable) -> str:
        """Return the name of the estimated function of `outcome`, as a report prints it."""
        if self.survival == "chance":
            return f"chance of {outcome} over {self.format_time(self.horizon_time)}"
        return f"{outcome} up to {self.format_time(self.horizon_time)}"

    def read_times(self, frame: Frame, outcome: Hashable, is_active: np.ndarray) -> np.ndarray:
        """Return the follow-up times in column `outcome` of `frame`, which must be nonnegative."""
        column = frame.read_column(outcome)
        if (column.kind == Kind.DURATION) != self.has_durations:
            raise TypeError(
                f"The outcome {outcome!r} holds {column.kind.value}, so the horizon cannot be "
                f"{self.horizon!r}. Give both as numbers, or both as durations."
            )
        if self.has_durations:
            days = column.values / _DAY.total_seconds()
            times = np.asarray(Checks().require_finite(f"The outcome {outcome!r}", days, is_active))
        else:
            times = frame.read_numeric("The outcome", outcome, is_active)
        message = f"The outcome {outcome!r} has negative times. Measure them from the treatment."
        Checks().require(times >= 0, Status.BAD_OPTION, message)
        return times

    def read_events(self, frame: Frame, is_active: np.ndarray) -> np.ndarray:
        """Return whether each row's event was observed, as opposed to censored."""
        flags = frame.read_numeric("The event", self.event, is_active)
        message = f"The event {self.event!r} must be yes or no: true or 1 where it was observed."
        Checks().require(np.isin(flags, [0, 1]), Status.BAD_OPTION, message)
        return flags > 0
