"""Reduce compilation time, which dominates the run time of the test suite."""

import os

from jaxpolicy.backend import platforms

platforms._MAX_NEW_MAPPINGS = platforms._MAX_MAPPINGS  # use more memory to avoid recompilation
_FLAGS = platforms.FAST_COMPILE_CPU_OPTIONS | {"xla_backend_optimization_level": 0}
os.environ.setdefault("XLA_FLAGS", " ".join(f"--{k}={str(v).lower()}" for k, v in _FLAGS.items()))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.pop("TQDM_DISABLE", None)  # some tests read the progress bars
os.environ.setdefault("MPLBACKEND", "agg")
