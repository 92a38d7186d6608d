"""Estimates of effects and policy values, with confidence intervals and bounds."""
