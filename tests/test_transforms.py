"""Tests of the public array functions under nested `jit`, `vmap`, `grad`, `jvp` and `scan`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpolicy as jp
from tests import core_calls


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def compute_inner_product(left, right):
    return sum(float((a * b).sum()) for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("name", core_calls.FAST_FUNCTIONS)
@pytest.mark.slow
def test_nested_transforms_match_eager_calls_and_finite_differences(name):
    function = core_calls.FAST_FUNCTIONS[name]
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def apply_transforms(batch, tangent):
        """Return the gradient of a scan over a vmap of `batch`, and a JVP along `tangent`."""

        def sum_batch_values(batch):
            values = jax.lax.map(lambda data: function(*data), batch, batch_size=2)
            return values.sum(), values

        first_inputs = tuple(part[0] for part in batch)
        return jax.grad(sum_batch_values, has_aux=True)(batch), jax.jvp(
            function, first_inputs, tangent
        )[1]

    with jax.enable_x64():
        data, tangent = core_calls.make_inputs(), core_calls.make_inputs(1)
        perturbed = [[a + h * b for a, b in zip(data, tangent, strict=True)] for h in (1e-6, -1e-6)]
        batch = stack_trees([data, *map(tuple, perturbed), core_calls.make_inputs(2)])
        (gradient, values), derivative = apply_transforms(batch, tangent)
        assert float(values[3]) == pytest.approx(
            float(function(*core_calls.make_inputs(2))), rel=1e-8
        )
        expected = float(values[1] - values[2]) / 2e-6
        assert compute_inner_product([part[0] for part in gradient], tangent) == pytest.approx(
            expected, rel=1e-5
        )
        assert float(derivative) == pytest.approx(expected, rel=1e-5)
        apply_transforms(batch, core_calls.make_inputs(3))


def test_new_data_and_seeds_do_not_recompile(caplog, monkeypatch):
    for function in core_calls.FAST_FUNCTIONS.values():
        if function is not core_calls.run_monte_carlo:  # it creates a new closure per call
            function(*core_calls.make_inputs(0))
            monkeypatch.setattr(core_calls, "KEY", jax.random.split(core_calls.KEY)[0])
            with jax.log_compiles():
                function(*core_calls.make_inputs(1))
    assert [r.getMessage()[:80] for r in caplog.records if "Compiling" in r.getMessage()] == []


def test_eager_grad_propagates_to_trial_closure_variables():
    data = core_calls.make_inputs()
    eager, compiled = (
        transform(jax.grad(core_calls.run_monte_carlo, 2))(*data)
        for transform in (lambda f: f, jax.jit)
    )
    np.testing.assert_allclose(eager, compiled, atol=1e-6)
    assert abs(eager).max() > 0


def test_summary_gradient_ignores_failed_replication():
    values = jnp.array([1, 2, jnp.nan, 3])
    estimates = jp.Estimate(values, 0 * values + 1, jnp.array([0, 0, 1, 0]))
    derivative = jax.grad(lambda truth: jp.summarize(estimates, truth).rmse.value)(0.0)
    assert float(derivative) == pytest.approx(-2 / (14 / 3) ** 0.5)


def test_failed_call_has_nan_gradient():
    x, w, y, weights = core_calls.make_inputs()
    gradient = jax.jit(jax.grad(core_calls.FAST_FUNCTIONS["dose_scores"], 2))(
        x, w, y, weights.at[0].set(-1)
    )
    assert np.isnan(gradient[1:]).all()
