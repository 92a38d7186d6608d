"""Validation, centering and padding of the input rows for the nuisance fits."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxpolicy.backend.arrays import Array, xp
from jaxpolicy.backend.batching import get_padded_length
from jaxpolicy.backend.column_blocks import choose_block_width
from jaxpolicy.backend.host import (
    compute_centering_offsets,
    get_working_dtype,
    is_true_or_traced,
    promote_to_float,
)
from jaxpolicy.core.checks import (
    MAX_MAGNITUDE,
    Checks,
    as_clusters,
    as_numbers,
    as_rows,
    require_float32_range,
)
from jaxpolicy.core.moments import split_cluster_dimensions
from jaxpolicy.core.pytree import pytree
from jaxpolicy.core.status import Status


@pytree
class Sample:
    """The validated, centered and padded data that the methods of an `Estimand` receive.

    The rows are padded so that similar sample sizes reuse one compiled executable. Padding has
    weight zero, and every row of weight zero is a copy of the first row of positive weight, so
    weight any sum over the rows by `weights`. In the shapes below, "rows" includes the padding.
    `Estimand.score` receives a single row, whose arrays have no row axis.

    Attributes:
        x: The covariates, (rows, covariates). NaN is a missing value.
        w: The treatment, (rows,), as floats.
        y: The outcome, (rows,).
        weights: The sampling weights, (rows,), scaled to a maximum of 1.
        clusterings: Integer cluster codes, (rows,), or (rows, 2) for two-way clustering. None if
            the rows are independent.
        columns: The extra columns that `Estimand.read` returned, also available as `sample[name]`.
        offsets: The high and low parts of the constants subtracted from `x`, `w` and `y`, with
            shape (2, covariates + 2). They are zero for a column not in `Estimand.centred`.
        row_count: The number of rows before padding.
        is_new: Whether the models were fit to other rows, as in `apply_scores`.
    """

    x: Array
    w: Array
    y: Array
    weights: Array
    clusterings: Array | None
    columns: dict[str, Array]
    offsets: Array
    row_count: int
    is_new: bool

    def __getitem__(self, name: str) -> Array:
        """Return the extra column `name`, or raise `ValueError` if it was not passed."""
        if name not in self.columns:
            raise ValueError(
                f"The column {name!r} is missing. Pass it to cross_fit, and to apply_scores for "
                "new rows."
            )
        return self.columns[name]

    @property
    def clusters(self) -> Array | None:
        """The first dimension of `clusterings`, (rows,), by which folds are assigned, or None."""
        return split_cluster_dimensions(self.clusterings)[0]

    @property
    def origins(self) -> Array:
        """The constants subtracted from each column of `x`, `w` and `y`, (covariates + 2,).

        For example, `y + origins[-1]` is the original outcome. They are float64 unless traced.
        """
        return promote_to_float(self.offsets).sum(axis=0)

    def align_rows(self, values: Array) -> Array:
        """Pad `values`, which has one entry per input row, to match the rows of this sample.

        As in `x`, each row of zero weight becomes a copy of the first row of positive weight.
        """
        return xp.take(values, _get_source_indices(self.weights), axis=0)

    def read_column(
        self, name: str, values: Any, checks: Checks, shape: tuple | None = None
    ) -> Array:
        """Validate and pad an extra column, for use in `Estimand.read`.

        Args:
            name: The column's name in error messages.
            values: One entry per input row. It must be finite where the weight is positive.
            checks: The `checks` argument of `Estimand.read`.
            shape: The required shape of each row's entry. None accepts any shape.

        Returns:
            The padded column, in float64 unless it is traced.
        """
        values = promote_to_float(as_numbers(name, values))
        as_rows(name, values, self.row_count, ndim=max(values.ndim, 1))
        if shape is not None and values.shape[1:] != shape:
            raise ValueError(
                f"{name} has shape {values.shape}, expected {(self.row_count, *shape)}."
            )
        is_active = (self.weights[: self.row_count] > 0).reshape(-1, *[1] * (values.ndim - 1))
        return self.align_rows(checks.require_finite(name, values, is_active))

    def read_score_column(self, name: str, values: Any, checks: Checks) -> Array:
        """Validate and pad `values` like `read_column`, and cast them for `Estimand.score`.

        Booleans stay booleans, and integers become int32 if they are in its range. Other values
        get the dtype of `y`, and fail `checks` if rounding changes any by over 1e-4 of their range.
        """
        values = as_numbers(name, values)
        precise = self.read_column(name, values, checks)
        if values.dtype.kind in "biu" and is_true_or_traced(xp.all(xp.abs(precise) < 2**31)):
            return self.align_rows(values).astype(bool if values.dtype == bool else np.int32)
        rounded, value_range = precise.astype(self.y.dtype), xp.ptp(precise)
        checks.require(
            (xp.abs(rounded - precise).max() <= 1e-4 * value_range) | (value_range == 0),
            Status.BAD_OPTION,
            f"{name} loses precision in {self.y.dtype}: the rounding error exceeds 1e-4 of its "
            "range. Subtract a constant from it.",
        )
        return rounded


def read_sample(
    data: Mapping[str, Any],
    checks: Checks,
    centered_columns: Collection[str] = (),
    offsets: Array | None = None,
    w_name: str = "w",
    device_count: int = 1,
) -> Sample:
    """Return the standard columns of `data` as a `Sample`, padded to shard evenly across devices.

    Pass the `offsets` of the training sample for new rows. If `offsets` is None, they are computed
    for `centered_columns`, and are zero for the other columns.
    """
    if not isinstance(data, Mapping) or not {"x", "w", "y"} <= set(data):
        raise TypeError('data must be a mapping of arrays, with at least "x", "w" and "y".')
    x = as_rows("x", data["x"], ndim=2)
    row_count = len(x)
    w, y = (as_rows(name, data[name], row_count, ndim=1) for name in "wy")
    if row_count == 0:
        raise ValueError("There are too few rows: x has 0 rows.")
    dtype = get_working_dtype(x, w, y)
    weights = checks.validate_weights(data.get("weights"), row_count)
    is_active = weights > 0
    x = promote_to_float(x)
    message = "The covariates x have infinite values. Cap them, or mark them as missing with NaN."
    checks.require(~xp.isinf(x) | ~is_active[:, None], Status.NOT_FINITE, message)
    w = checks.require_finite(w_name, promote_to_float(w), is_active)
    y = checks.require_finite("The outcome y", promote_to_float(y), is_active)

    padding = -(-get_padded_length(row_count) // device_count) * device_count - row_count
    weights = xp.pad(weights, (0, padding)).astype(dtype)
    source_indices = _get_source_indices(weights)
    is_new = offsets is not None
    if offsets is not None and offsets.shape[1] != x.shape[1] + 2:
        raise ValueError(
            f"x has {x.shape[1]} columns, but the models were fit to {offsets.shape[1] - 2}."
        )

    def prepare_block(block: Array, role: str, start_index: int) -> tuple[Array, Array]:
        """Return the columns in `block`, padded and centered, and their offsets."""
        block = xp.take(block, source_indices, axis=0)
        column_indices = np.arange(block.shape[1]) + start_index
        if dtype == np.float32:
            names = [f"Column {j} of x" if role == "x" else role for j in column_indices]
            require_float32_range(block, names)
            # Clipping is harmless, because the models winsorize the covariates.
            block = block.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE) if role == "x" else block
        if offsets is not None:
            block_offsets = offsets[:, column_indices]
        elif role in centered_columns:
            block_offsets = compute_centering_offsets(block)
        else:
            block_offsets = np.zeros((2, len(column_indices)))
        block_offsets = block_offsets.astype(dtype)
        return (block - block_offsets[0] - block_offsets[1]).astype(dtype), block_offsets

    width = choose_block_width(x)
    blocks = [
        prepare_block(x[:, j : j + width], "x", j) for j in range(0, max(x.shape[1], 1), width)
    ]
    blocks += [prepare_block(w[:, None], "w", -2), prepare_block(y[:, None], "y", -1)]
    (*x_blocks, w, y), offset_blocks = zip(*blocks, strict=True)
    x, offsets = xp.hstack(x_blocks), xp.hstack(offset_blocks)
    if (clusters := data.get("clusters")) is not None:
        clusters = as_clusters(clusters, row_count)
        clusters = xp.pad(clusters, [(0, padding), (0, 0)][: clusters.ndim])
    return Sample(x, w[:, 0], y[:, 0], weights, clusters, {}, offsets, row_count, is_new)


def _get_source_indices(weights: Array) -> Array:
    """Return each row's index, or that of the first positive-weight row where `weights` is 0."""
    return xp.where(weights > 0, np.arange(len(weights)), xp.argmax(weights > 0))
