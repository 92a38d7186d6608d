"""Broadcasting of costs that are specified as a scalar, per action, per row, or per both."""

from typing import Any

import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.host import promote_to_float
from jaxpolicy.core.checks import as_numbers


def broadcast_to_rows_and_actions(
    name: str, values: Any, row_count: int, action_count: int
) -> Array:
    """Broadcast `values`, the argument `name`, to shape (row_count, action_count).

    A scalar or per-row value applies to every action except the baseline, action 0, which gets
    zero.
    """
    values = promote_to_float(as_numbers(name, values))
    if values.shape == (row_count,) == (action_count,) and row_count > 1:
        raise ValueError(
            f"{name} has {row_count} values, which could be one per row or one per action. "
            f"Reshape it to ({row_count}, 1) or (1, {action_count})."
        )
    if values.shape in [(), (row_count,), (row_count, 1)]:
        values = xp.where(np.arange(action_count) > 0, values.reshape(-1, 1), 0)
    elif values.shape not in [(action_count,), (1, action_count), (row_count, action_count)]:
        raise ValueError(
            f"{name} must be a scalar, or have one value per action ({action_count}), per row "
            f"({row_count:,}) or per row and action, but has shape {values.shape}."
        )
    return xp.broadcast_to(values, (row_count, action_count))


def compute_incremental_cost(cost: Any, row_count: int, action_count: int) -> Array:
    """Return each action's `cost` minus the baseline's, with shape (row_count, action_count)."""
    cost = broadcast_to_rows_and_actions("cost", cost, row_count, action_count)
    return cost - cost[:, :1]
