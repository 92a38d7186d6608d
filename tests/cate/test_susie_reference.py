"""The sum of single effects matches a NumPy implementation on an explicit design matrix.

The reference evaluates every pattern on every row, whereas the library works on histograms.
"""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import expit, logsumexp, ndtri

from jaxpolicy.cate.susie import WeightedObservations, fit_susie

ROW_COUNT, MISSING_BIN = 300, 256
IS_CATEGORY, EMPHASIS = np.array([False, False, True]), np.array([1.0, 3.0, 1.0])
PAIRS = list(itertools.combinations_with_replacement(range(3), 2))
# The joint prior of a pair's factor types: step, sign and slope.
FACTOR_PRIOR = np.array([[0.38, 0.03, 0.06], [0.03, 0.34, 0], [0.06, 0, 0.1]])


def compute_normal_scores(bin_count):
    return np.append(ndtri((np.arange(bin_count) + 0.5) / bin_count), 0)


def build_steps(bin_count):
    """Return the indicators of being above and below each cut, which are 0 in the missing bin."""
    indices, cuts = np.append(np.arange(bin_count), np.nan), np.arange(1, bin_count)[:, None]
    return 1.0 * (indices >= cuts), 1.0 * (indices < cuts)


def normalize_spreads(patterns):
    return patterns.std(axis=1) / patterns.std(axis=1).sum()


def coarsen_bins(bins):
    return np.where(bins == MISSING_BIN, 16, np.where(IS_CATEGORY[:, None], bins % 16, bins // 16))


def build_main_patterns(is_category):
    """Return one column's patterns, of shape (pattern_count, bin_count), and their prior."""
    if is_category:
        return np.eye(257), np.ones(257)
    scores = compute_normal_scores(256)
    distances = scores - scores[16:256:16, None]
    families = [
        (0.3, build_steps(256)[0]),
        (0.25, np.array([scores, np.tanh(scores)])),
        (0.17, np.vstack([distances, -distances]).clip(0)),
        (0.25, np.vstack([np.exp(-0.5 * (distances / width) ** 2) for width in (0.35, 0.7, 1.4)])),
        (0.03, np.eye(257)[-1:]),
    ]
    prior = np.concatenate([mass * normalize_spreads(family) for mass, family in families])
    return np.vstack([family for _, family in families]), prior


def build_pair_factors(is_category):
    """Return one column's factors by coarse bin, and their prior given each factor type."""
    if is_category:
        return np.eye(17), np.ones((3, 17))
    above, below = build_steps(16)
    prior, spreads = np.zeros((3, 46)), normalize_spreads(above)
    prior[0, :30], prior[1, 30:45], prior[2, 45] = np.tile(spreads, 2) / 2, spreads, 1
    return np.vstack([above, below, above - below, compute_normal_scores(16)]), prior


def build_design(bins, precision):
    """Return the centered, nonconstant patterns, of shape (pattern_count, rows), and the prior."""
    main_blocks, pair_blocks, coarse_bins = [], [], coarsen_bins(bins)
    for column in range(3):
        patterns, prior = build_main_patterns(IS_CATEGORY[column])
        main_blocks.append((patterns[:, bins[column]], prior, EMPHASIS[column]))
    for i, j in PAIRS:
        (left, left_prior), (right, right_prior) = map(build_pair_factors, IS_CATEGORY[[i, j]])
        products = left[:, None, coarse_bins[i]] * right[None, :, coarse_bins[j]]
        prior = left_prior.T @ FACTOR_PRIOR @ right_prior
        emphasis = np.sqrt(EMPHASIS[i] * EMPHASIS[j]) * (2 if i == j else 1)
        pair_blocks.append((products.reshape(-1, ROW_COUNT), prior.ravel(), emphasis))
    designs, priors = [], []
    for mass, blocks in (0.4, main_blocks), (0.5, pair_blocks):
        total_emphasis = sum(block[2] for block in blocks)
        for patterns, prior, emphasis in blocks:
            centered = patterns - np.average(patterns, axis=1, weights=precision)[:, None]
            is_kept = (np.average(centered**2, axis=1, weights=precision) > 1e-3) & (prior > 0)
            designs.append(centered[is_kept])
            priors.append(mass * emphasis / total_emphasis * prior[is_kept] / prior[is_kept].sum())
    return np.vstack(designs), np.concatenate(priors)


def fit_reference(bins, target, precision, scaled_noise, noise_total, row_value):
    """Return the posterior mean of each row, and the log Bayes factor of each added effect."""
    design, prior = build_design(bins, precision)
    total = precision.sum()
    information = design**2 @ precision
    score_variance = design**2 @ (precision * (1 + scaled_noise) / 2)
    effective_size = row_value * total**2 / (precision**2).sum()
    signal_to_noise = effective_size * np.outer(
        np.square([0.05, 0.15, 0.4]), np.sqrt(np.minimum(4 * information / total, 1))
    )
    shrinkage = signal_to_noise / (1 + signal_to_noise)
    linear = compute_normal_scores(256)[bins[~IS_CATEGORY]]
    linear -= np.average(linear, axis=1, weights=precision)[:, None]
    gram = linear * precision @ linear.T

    def fit_single_effect(residual):
        residual = residual - np.average(residual, weights=precision)
        scale = np.sqrt(max(precision @ residual**2 / noise_total, 1))
        score, linear_score = (terms @ (precision * residual / scale) for terms in (design, linear))
        log_odds = np.log(prior / 3 / np.sqrt(1 + signal_to_noise))
        log_odds += shrinkage * score**2 / score_variance / 2
        ridge_fits, ridge_log_odds = [], []
        for variance in 4.0 ** np.arange(-1, 6) / total:
            slopes = np.linalg.solve(gram + np.eye(2) / variance, linear_score)
            log_determinant = np.linalg.slogdet(np.eye(2) + variance * gram)[1]
            ridge_fits.append(slopes @ linear)
            ridge_log_odds.append(np.log(0.1 / 7) + (slopes @ linear_score - log_determinant) / 2)
        log_factor = logsumexp(np.append(log_odds, ridge_log_odds))
        coefficients = (np.exp(log_odds - log_factor) * shrinkage).sum(axis=0) * score / information
        mean = coefficients @ design + np.exp(ridge_log_odds - log_factor) @ ridge_fits
        return scale * expit(log_factor + np.log(3)) * mean, log_factor

    effects, log_factors = np.zeros((12, ROW_COUNT)), []
    for index in range(12):
        effects[index], log_factor = fit_single_effect(target - effects.sum(axis=0))
        log_factors.append(log_factor)
        if index >= 3 and log_factor <= 0:
            break
    for index in range(np.count_nonzero(np.array(log_factors) > 0)):
        effects[index] = fit_single_effect(target - effects.sum(axis=0) + effects[index])[0]
    return np.average(target, weights=precision) + effects.sum(axis=0), log_factors


@pytest.mark.parametrize("signal", [0, 0.5, 3], ids=["null", "weak", "strong"])
def test_posterior_mean_and_bayes_factors_match_the_reference(signal):
    rng = np.random.default_rng(0)
    bins = rng.integers([[256], [256], [5]], size=(3, ROW_COUNT)).astype(np.int16)
    effect = (bins[0] > 90) * (bins[1] < 160) + bins[1] / 200 - (bins[2] == 3) + (bins[0] > 200)
    bins[0, ::15] = MISSING_BIN
    precision = rng.uniform(0.5, 2, ROW_COUNT)
    noise = rng.normal(size=ROW_COUNT) / np.sqrt(precision)
    precision[::20] = 0
    scaled_noise = precision * noise**2
    observations = 1 + signal * effect + noise, precision, scaled_noise, scaled_noise.sum(), 0.8

    with np.errstate(all="ignore"):  # as in the library's callers; constant patterns are masked
        fit = fit_susie(bins, IS_CATEGORY, WeightedObservations(*observations), EMPHASIS)
    intercept, main_tables, pair_tables, _, first_log_factor, last_log_factor = jax.tree.leaves(fit)
    coarse_bins = coarsen_bins(bins)
    actual = intercept + np.take_along_axis(main_tables, bins, axis=1).sum(axis=0)
    for table, (i, j) in zip(pair_tables, PAIRS, strict=True):
        actual += table[coarse_bins[i], coarse_bins[j]]

    expected, log_factors = fit_reference(bins, *observations)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert first_log_factor == pytest.approx(log_factors[0], abs=1e-3)
    assert last_log_factor == pytest.approx(log_factors[-1], abs=1e-3)
