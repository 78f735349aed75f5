"""Reading JSON files into typed records."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.runtime import limits

_BLOCK_SIZE = 1 << 16
_STRING_OR_NON_FINITE = re.compile(rb'"(?:[^"\\]|\\.)*"|-?Infinity|NaN')
# msgspec reads these strings as floats. Their needless escape sequences make them unique, so they can be restored.
_QUOTED_NUMBERS = {b"Infinity": rb'"\u0049nfinity"', b"-Infinity": rb'"-\u0049nfinity"', b"NaN": rb'"\u004eaN"'}


def read_utf8(path: PathLike) -> bytes:
    """Return the UTF-8 text of the file at `path`, which may be gzipped and in any encoding that JSON allows."""
    is_gzipped = Path(path).suffix.lower() == ".gz"
    limit = limits.MAX_JSON_BYTES
    try:
        limits.require_at_most(size := Path(path).stat().st_size, limit, f"bytes in {path}", "split it by images")
        if is_gzipped:
            limit = min(limit, max(limits.MAX_DECOMPRESSED_BYTES, limits.MAX_COMPRESSION_RATIO * size))
        with (gzip.open if is_gzipped else open)(path, "rb") as file:
            content: Any = b"".join(islice(iter(partial(file.read, _BLOCK_SIZE), b""), limit // _BLOCK_SIZE + 1))
        if len(content) > limit:
            raise InputError(f"{path} decompresses to more than its limit of {limit:,} bytes; decompress or split it")
        # `content` is reassigned, so that only two of the three copies are in memory at a time.
        content = content.decode(json.detect_encoding(content))
        return content.encode()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a complete gzip file ({error}); copy it again, or drop the .gz") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8, or name it .gz if it is gzipped") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


def quote_non_finite_numbers(text: bytes) -> bytes:
    """Make Python's `Infinity` and `NaN`, which JSON lacks, readable as floats."""
    if b"Infinity" in text or b"NaN" in text:
        try:
            # A compressed mask often contains "NaN", and parsing is far faster than the substitution.
            msgspec.json.decode(text, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            return _STRING_OR_NON_FINITE.sub(lambda match: _QUOTED_NUMBERS.get(match[0], match[0]), text)
    return text


def restore_non_finite_numbers(text: bytes) -> bytes:
    """Invert `quote_non_finite_numbers`."""
    for number, quoted in _QUOTED_NUMBERS.items():
        text = text.replace(quoted, number)
    return text


def decode_json(text: bytes, target_type: Any, path: PathLike, expected: str, first_row: int = 0) -> Any:
    """Parse JSON, and raise an `InputError` that locates any error.

    Args:
        text: UTF-8 JSON.
        target_type: the type to decode as.
        path, expected: the file and a description of its format, for error messages.
        first_row: if `text` is a chunk of a longer list, the index of its first row, for error messages.

    Returns:
        An instance of `target_type`.
    """
    try:
        return msgspec.json.decode(text, type=target_type, strict=False)
    except msgspec.ValidationError as error:
        cause = re.sub(r"\$\[(\d+)\]", lambda match: f"$[{int(match[1]) + first_row}]", str(error))
        if null_match := re.search(r"got `null` - at `\$\.?(\w*)\[(\d+)\]\.(\w+)`", cause):
            table = f" of `{null_match[1]}`" if null_match[1] else ""
            raise InputError(
                f"{path}: `{null_match[3]}` is null in row {null_match[2]}{table}; give it a value"
            ) from error
        raise InputError(f"{path}: {cause}; expected {expected}") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply; expected {expected}") from error
    except msgspec.DecodeError as error:
        byte_offset = re.search(r"byte (\d+)", str(error))
        end = int(byte_offset[1]) + 12 if byte_offset else len(text)
        excerpt = text[max(end - 40, 0) : end].decode(errors="replace")
        if re.search("NaN|Infinity", excerpt):
            raise InputError(
                f"{path} contains a NaN or infinite number, near {excerpt!r}; remove those rows"
            ) from error
        raise InputError(
            f"{path} is not valid JSON: {error}, near {excerpt!r}; correct it or export it again"
        ) from error


@contextmanager
def prefix_errors_with_path(path: PathLike) -> Iterator[None]:
    """Prefix the message of an `InputError` with `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from error
