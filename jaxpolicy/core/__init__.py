"""Pytrees, status codes, validation, weighted statistics and fold assignment."""
