"""Resolving an annotation file's `file_name` values to files under an image directory."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.text_rows import list_files

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".mpo", ".avif", ".jp2", ".pfm")


class ImagePathResolver:
    """Resolves `file_names` under `directory` only. Symbolic links under `directory` are followed."""

    def __init__(self, directory: PathLike, file_names: Iterable[str]) -> None:
        self.root = Path(directory).resolve()
        self._absolute_directory = Path(os.path.abspath(directory))
        self._file_names = file_names

    def resolve_path(self, file_name: str) -> Path:
        """Return the file at `file_name`, else the one at its longest suffix that no other name shares.

        Raises:
            InputError: if there is no such file under the directory.
        """
        if path := self._find_file(file_name.replace("\\", "/")):
            return path
        for suffix in list_suffixes(file_name):
            if path := self._find_file(suffix):
                if self._suffix_counts[suffix] > 1:
                    raise InputError(
                        f"file_name={file_name!r} is ambiguous under {self.root}: {self._suffix_counts[suffix]} file "
                        f"names end in {suffix!r}; give the directory that contains their subdirectories"
                    )
                return path
        raise InputError(
            f"cannot find the image with file_name={file_name!r} under {self.root}; restore it, or correct the image "
            "directory (files outside it are never read)"
        )

    def _find_file(self, file_name: str) -> Path | None:
        # `..` is collapsed before any file system access, so it cannot leave the target of a symbolic link either.
        path = Path(os.path.normpath(self.root / file_name))
        for base in (self.root, self._absolute_directory):
            if path.is_relative_to(base):
                path = self.root / path.relative_to(base)
                return path if os.path.isfile(path) else None
        return None

    @cached_property
    def _suffix_counts(self) -> Counter[str]:
        distinct_names = {tuple(list_suffixes(file_name)) for file_name in self._file_names}
        return Counter(suffix for suffixes in distinct_names for suffix in suffixes)


def list_suffixes(file_name: str) -> list[str]:
    """Return the path's trailing component sequences, the longest first."""
    parts = [part for part in file_name.replace("\\", "/").split("/") if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def resolve_file_names(directory: PathLike, file_names: Sequence[str]) -> list[str]:
    """Confine file names to `directory`, for a data loader that joins the two itself.

    Args:
        directory: the image directory.
        file_names: the `file_name` of every image in the data set.

    Returns:
        For each name, the path of an existing file relative to `directory`, without `..`.
    """
    resolver = ImagePathResolver(directory, file_names)
    return [resolver.resolve_path(file_name).relative_to(resolver.root).as_posix() for file_name in file_names]


def list_image_files(directory: Path, recursive: bool = True) -> list[Path]:
    """Return the sorted image files under `directory`."""
    return list_files(directory, _IMAGE_SUFFIXES, recursive)
