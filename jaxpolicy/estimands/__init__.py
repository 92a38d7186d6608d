"""One module per estimand: its nuisance models and its doubly robust score."""
