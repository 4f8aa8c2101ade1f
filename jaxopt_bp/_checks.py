"""Early errors for bad options."""

import numbers
from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name}={value!r} is unknown; use one of {', '.join(map(repr, choices))}."
        )


def check_count(name: str, value: object, least: int = 0) -> None:
    """Counts shape the compiled program, so they cannot be traced."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} must be a Python integer, not {value!r}. "
            f"Under optax.inject_hyperparams, list {name!r} in static_args."
        )
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def check_range(
    name: str, value: object, low: float, high: float = float("inf"), *, closed: bool = False
) -> None:
    """Requires low < value < high, or low <= value when `closed`. Arrays and schedules pass."""
    if not isinstance(value, numbers.Real):
        if isinstance(value, str):
            raise TypeError(f"{name} must be a number, not {value!r}.")
        return
    if not (low < float(value) < high or (closed and value == low)):
        raise ValueError(f"{name} must lie in {'[' if closed else '('}{low}, {high}), not {value}.")
