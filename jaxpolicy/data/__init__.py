"""Conversion of a data frame to a `Dataset`."""
