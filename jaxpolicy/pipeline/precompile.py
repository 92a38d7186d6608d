"""Compilation of the tree search in a background thread, while the nuisance models are fit."""

import contextlib

import numpy as np

from jaxpolicy.backend.threads import run_in_background
from jaxpolicy.data.dataset import Dataset
from jaxpolicy.trees.fit import fit_tree

_MAX_ROW_COUNT = 100_000


def precompile_search(dataset: Dataset) -> contextlib.AbstractContextManager[None]:
    """Compile the search, the largest executable of a report, by running one step on noise."""
    features, options = dataset.features, dataset.specification.options

    def search_noise() -> None:
        if max(options.depth) == 2 and len(features) < _MAX_ROW_COUNT:
            noise = np.random.default_rng(0).random(dataset.cost.shape)
            fit_tree(features, noise, 2, options.min_leaf_size, work_limit=0, progress=False)

    return run_in_background(search_noise)
