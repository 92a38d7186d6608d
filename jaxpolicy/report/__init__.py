"""The entry point `learn_policy`, and the rendering of its results as text, HTML and plots."""
