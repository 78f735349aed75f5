"""Input size limits, all well above realistic use."""

from ctxcalib.errors import InputError

MAX_JSON_BYTES = 8 << 30
# JSON compresses about tenfold, so a small file with a far higher ratio is not a data set.
MAX_DECOMPRESSED_BYTES = 128 << 20
MAX_COMPRESSION_RATIO = 200
MAX_XML_BYTES = 64 << 20
MAX_BOXES_PER_IMAGE = 30_000
MAX_CLASSES = 20_000
# The audit stores a count for each pair of classes.
MAX_AUDIT_CLASSES = 5000


def require_at_most(count: int, limit: int, description: str, remedy: str) -> None:
    """Raise an `InputError` if `count` exceeds `limit`.

    Args:
        count, limit: the actual and the maximum number.
        description: what is counted, such as "classes".
        remedy: the advice that ends the message.
    """
    if count > limit:
        raise InputError(f"{count:,} {description} are more than the limit of {limit:,}; {remedy}")
