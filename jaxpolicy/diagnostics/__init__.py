"""Checks of overlap, dose support and instrument strength."""
