"""Simulation designs with known ground truth, and the Monte Carlo runner."""
