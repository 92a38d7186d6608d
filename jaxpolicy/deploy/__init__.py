"""Deployment of a policy: prediction on data frames, serialization, SQL export and plots."""
