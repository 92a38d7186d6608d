"""The cross-fitting engine, its folds, and `Scores`."""
