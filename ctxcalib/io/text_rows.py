"""Text files with one box on each line, as whitespace-separated fields. Shapes: N lines."""

import glob
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.io.json_file import read_utf8
from ctxcalib.runtime.gc_control import disable_gc
from ctxcalib.runtime.progress import track_progress
from ctxcalib.structures.segments import compute_offsets


class TextRows(NamedTuple):
    """The non-blank lines of `paths`.

    Attributes:
        file_index, line_numbers: (N,) each line's index into `paths`, and its 1-based number in that file.
        keys: each line's first field.
        lengths: (N,) the number of fields after the first.
        values: those fields of all lines, concatenated, as float64.
    """

    paths: Sequence[Path]
    file_index: Tensor
    line_numbers: Tensor
    keys: list[str]
    lengths: Tensor
    values: Tensor

    def get_column(self, index: int | Tensor) -> Tensor:
        """Return (N,) each line's value at `index`, which counts from the field after the key."""
        return self.values[compute_offsets(self.lengths) + index]

    def require(self, is_valid: Tensor, problem: str) -> None:
        """Raise an `InputError` that names the first line where (N,) `is_valid` is false."""
        if not is_valid.all():
            row = int((~is_valid).nonzero()[0])
            raise InputError(f"{self.paths[int(self.file_index[row])]}, line {int(self.line_numbers[row])}: {problem}")


def read_lines(path: Path) -> list[str]:
    return read_utf8(path).decode().splitlines()


def list_files(directory: Path, suffixes: Sequence[str], recursive: bool = False) -> list[Path]:
    """Return the sorted files that have one of the lower-case `suffixes`, without hidden ones."""
    names = glob.glob("**" if recursive else "*", root_dir=directory, recursive=recursive)
    return [directory / name for name in sorted(names) if name.lower().endswith(tuple(suffixes))]


@disable_gc()
def read_text_rows(paths: Sequence[Path], expected: str) -> TextRows:
    """Parse `paths`. `expected` describes a line, for error messages."""
    keys: list[str] = []
    line_numbers: list[int] = []
    lengths: list[int] = []
    line_counts = []
    values = [np.zeros(0)]
    for path in track_progress(paths, "reading text files"):
        lines = {number: fields for number, line in enumerate(read_lines(path), 1) if (fields := line.split())}
        try:
            values.append(np.array([field for fields in lines.values() for field in fields[1:]], np.float64))
        except ValueError as error:
            raise InputError(f"{path}: {error}; expected lines of {expected}") from error
        keys += [fields[0] for fields in lines.values()]
        lengths += [len(fields) - 1 for fields in lines.values()]
        line_numbers += lines
        line_counts.append(len(lines))
    file_index, numbers, counts = (torch.tensor(row, dtype=torch.long) for row in (line_counts, line_numbers, lengths))
    return TextRows(
        paths, torch.repeat_interleave(file_index), numbers, keys, counts, torch.from_numpy(np.concatenate(values))
    )


def rewrite_lines(paths: Sequence[Path], edit: Callable[[int, list[str]], list[str] | None]) -> Iterator[list[str]]:
    """Yield each file's new lines. `edit` maps a row's index in `TextRows` and its fields to new fields, or None."""
    row_count = 0
    for path in paths:
        rows = [fields for line in read_lines(path) if (fields := line.split())]
        yield [" ".join(edited) for row, fields in enumerate(rows, row_count) if (edited := edit(row, fields))]
        row_count += len(rows)


def encode_lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
