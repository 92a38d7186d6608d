"""The steps of `learn_policy`, including the adjustment for residual confounding."""
