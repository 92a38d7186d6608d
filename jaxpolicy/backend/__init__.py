"""Dispatch between NumPy and JAX, and handle batching, sharding and platform settings."""
