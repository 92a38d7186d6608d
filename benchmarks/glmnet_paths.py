"""Compare elastic-net paths with stored glmnet results: `python -m benchmarks.glmnet_paths`."""

import json
from pathlib import Path

import jax
import numpy as np

import jaxpolicy as jp
from benchmarks.measure import print_header, print_row

_REFERENCE_DIRECTORY = Path(__file__).parents[1] / "tests/regression/reference"
REFERENCE = json.loads((_REFERENCE_DIRECTORY / "glmnet.json").read_text())


def fit_elastic_net_path(fit, **options):
    """Fit the `jp.ElasticNet` path in float64, with the settings of the glmnet reference `fit`."""
    x, y, weights = (np.array(REFERENCE[name], float) for name in ("x", fit["family"], "weights"))
    with jax.enable_x64():
        path = jp.ElasticNet(fit["l1_ratio"], folds=5).path(
            x,
            y,
            logistic=fit["family"] == "binomial",
            weights=weights,
            standardize=fit["standardize"],
            **{"penalties": np.array(fit["penalties"])} | options,
        )
        return jax.device_get(path)


def main():
    print_header("family", "l1 ratio", "standardised", "largest difference")
    for fit in REFERENCE["fits"]:
        difference = abs(fit_elastic_net_path(fit).coefficients - fit["coefficients"]).max()
        print_row(fit["family"], fit["l1_ratio"], fit["standardize"], difference)
    print(f"\nTarget: 1e-4 from the coefficients of glmnet {REFERENCE['glmnet']}.")


if __name__ == "__main__":
    main()
