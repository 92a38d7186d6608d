"""Nuisance models of the outcome, the dose density, the Riesz representer and the hazard."""
