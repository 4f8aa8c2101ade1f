"""The check of a learning rate that the method adapts or overrides, so that no schedule fits."""

from jaxopt_bp._checks import check_range


def check_fixed_rate(name: str, learning_rate: object) -> None:
    if callable(learning_rate):
        raise TypeError(
            f"{name} chooses its own step sizes, so learning_rate must be a number, not a "
            "schedule. steepest_descent and momentum take schedules."
        )
    check_range("learning_rate", learning_rate, 0)
