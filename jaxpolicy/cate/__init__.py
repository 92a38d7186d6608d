"""Conditional average treatment effects (CATE): shrinkage and tests of heterogeneity."""
