"""The rows of a Jacobian, and what dense layers save on them."""
