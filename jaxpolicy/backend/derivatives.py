"""Custom derivatives for loops with a dynamic trip count, which reverse mode cannot unroll."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxpolicy.backend.arrays import Array, has_jax_array
from jaxpolicy.backend.linalg import solve_positive_definite


def attach_implicit_derivative(
    solution: Array, gradient: Callable[[Array], Array], hessian: Callable[[Array], Array]
) -> Array:
    """Return `solution` with the derivatives implied by `gradient(solution) == 0`.

    The derivatives follow from the implicit function theorem, so they do not depend on the solver's
    iterations. `hessian` is called only under differentiation.
    """

    def solve_tangent(matvec: Callable, right_side: Array) -> Array:
        def solve_hessian_system(_: Any, right_side: Array) -> Array:
            matrix = hessian(solution)
            scale = jax.lax.rsqrt(jnp.diag(matrix))
            return scale * solve_positive_definite(
                scale[:, None] * matrix * scale, scale * right_side
            )

        return jax.lax.custom_linear_solve(matvec, right_side, solve_hessian_system, symmetric=True)

    solution = jax.lax.stop_gradient(solution)
    return jax.lax.custom_root(gradient, solution, lambda _, root: root, solve_tangent)


def with_surrogate_derivative(
    primal: Callable[..., Any], surrogate: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function that evaluates `primal`, or `surrogate` under `grad` and `jvp`.

    `primal` and `surrogate` must compute the same mathematical function.
    """
    function = jax.custom_jvp(primal)
    function.defjvp(lambda primals, tangents: jax.jvp(surrogate, primals, tangents))
    return lambda *inputs: (function if has_jax_array(jax.tree.leaves(inputs)) else primal)(*inputs)
