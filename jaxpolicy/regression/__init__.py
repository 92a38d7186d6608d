"""Basis expansions and penalized regression. This package does not refer to treatments."""
