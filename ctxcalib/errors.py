"""The error that bad input raises."""

from collections.abc import Iterable


class InputError(ValueError):
    """The user's input is invalid. The message names the cause and the remedy."""


def format_examples(values: Iterable[object], max_items: int = 5) -> str:
    """Format the first `max_items` of `values` for an error message, with the number of omitted ones."""
    examples = [repr(value) for value in values]
    suffix = f" and {len(examples) - max_items} more" if len(examples) > max_items else ""
    return ", ".join(examples[:max_items]) + suffix
