"""Pytest configuration that adds `jax`, `np` and `jp` to the doctest namespace."""

import jax
import numpy as np
import pytest

import jaxpolicy as jp


@pytest.fixture(autouse=True, scope="session")
def _populate_doctest_namespace(doctest_namespace):
    doctest_namespace.update(jax=jax, np=np, jp=jp)
