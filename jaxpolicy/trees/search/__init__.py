"""The search for the optimal tree, which docs/methods/search.md describes."""
