"""`fit_policy`: from scores to the default rule and its cross-validated gain."""
