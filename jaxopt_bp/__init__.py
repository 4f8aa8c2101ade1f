"""Levenberg-Marquardt and the other variations on backpropagation, as Optax optimizers."""
