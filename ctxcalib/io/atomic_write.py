"""Atomic file output, and validation of output paths."""

import gzip
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ctxcalib.errors import InputError, format_examples

PathLike = str | os.PathLike[str]

_DESCRIPTOR_PATH = re.compile(r"(?:/dev|/proc/(?P<pid>\d+)(?:/task/\d+)?)/fd/(?P<descriptor>\d+)")
_MAX_SYMLINK_DEPTH = 40


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Raise an `InputError`, before any computation, for an output that is unwritable, an input, or a duplicate.

    Args:
        outputs, inputs: file paths. None entries are skipped.
    """
    paths = [Path(output) for output in outputs if output]
    inputs = list(inputs)
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("two outputs name the same file; give each a different path")
    for path in paths:
        _check_output(path, inputs)


def _check_output(path: Path, inputs: list[PathLike | None]) -> None:
    if path.is_dir():
        raise InputError(f"the output {path} is a directory; give a file path")
    require_not_input(path, inputs)
    if not _is_stream(path):
        _require_writable_parent(path)


def check_output_directory(output: PathLike, names: Iterable[str], inputs: Iterable[PathLike | None]) -> None:
    """Raise an `InputError` unless `output` is a new directory, or one that holds only files of `names`."""
    path = Path(output)
    _require_writable_parent(path)
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"the output {path} is a file, but this format is a directory of files; give another path")
    require_not_input(path, inputs)
    existing_names = {file.relative_to(path).as_posix() for file in path.rglob("*") if not file.is_dir()}
    if other_names := sorted(existing_names - set(names)):
        raise InputError(
            f"the output {path} holds other files ({format_examples(other_names, 3)}); give a new directory"
        )


def require_not_input(path: Path, inputs: Iterable[PathLike | None]) -> None:
    if path.exists() and any(source and Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"the output {path} is also an input; give another path")


def _require_writable_parent(path: Path) -> None:
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"cannot write {path}: {directory} is not a writable directory; give another path")


def _match_descriptor_path(path: Path) -> re.Match[str] | None:
    """Follow symbolic links one at a time, since `Path.resolve` continues to the file behind a descriptor."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        path = path.parent.resolve() / path.name
        match = _DESCRIPTOR_PATH.fullmatch(str(path))
        if match or not path.is_symlink():
            return match
        path = path.parent / path.readlink()
    return None


def find_descriptor(path: PathLike) -> int | None:
    """Return this process's file descriptor that `path` names, such as 1 for /dev/stdout, or None."""
    match = _match_descriptor_path(Path(path))
    return int(match["descriptor"]) if match and match["pid"] in (None, str(os.getpid())) else None


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo() or _match_descriptor_path(path) is not None


def _append_to_stream(path: Path, content: bytes) -> None:
    descriptor = find_descriptor(path)
    print(end="", flush=True)
    # Reopening a descriptor's path would not share its offset, and later writes would overwrite `content`.
    with path.open("ab") if descriptor is None else open(descriptor, "wb", closefd=False) as stream:
        stream.write(content)


def _copy_permissions(source: os.stat_result, path: Path) -> None:
    created = path.stat()
    if (created.st_uid, created.st_gid) != (source.st_uid, source.st_gid):
        with suppress(OSError):
            os.chown(path, -1, source.st_gid)
            os.chown(path, source.st_uid, -1)
    mode = stat.S_IMODE(source.st_mode)
    # The group's permissions must not pass to another group. Some file systems have no modes.
    with suppress(PermissionError):
        path.chmod(mode if path.stat().st_gid == source.st_gid else mode & ~stat.S_IRWXG)


@contextmanager
def _open_replacement(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, and never has wider permissions than `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    existing = path.stat() if path.exists() else None
    mode = existing.st_mode & stat.S_IRWXU if existing else 0o666
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if existing:
            _copy_permissions(existing, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(output: PathLike, chunks: Iterable[bytes]) -> None:
    """Write a file atomically, keeping its permissions.

    Args:
        output: the path. A device, pipe or file descriptor is appended to.
        chunks: the content.
    """
    path = Path(output)
    if _is_stream(path):
        _append_to_stream(path, b"".join(chunks))
        return
    with _open_replacement(path.resolve()) as file:
        file.writelines(chunks)


def write_directory(output: PathLike, files: Iterable[tuple[str, bytes]]) -> None:
    """Write `files`, which are relative names with their content. None is replaced until all have been written."""
    path = Path(output).resolve()
    exists = path.exists()
    temporary_directory = (path if exists else path.parent) / f".{uuid.uuid4().hex}.tmp"
    temporary_directory.mkdir(0o700 if exists else 0o777, parents=True)
    try:
        names = []
        for name, content in files:
            (temporary_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary_directory / name).write_bytes(content)
            names.append(name)
        if not exists:
            temporary_directory.rename(path)
            return
        for name in dict.fromkeys(names):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            if (path / name).exists():
                _copy_permissions((path / name).stat(), temporary_directory / name)
            (temporary_directory / name).replace(path / name)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def write_text(output: PathLike, chunks: Iterable[bytes]) -> None:
    """Like `write_bytes`, but gzip the `chunks` if `output` ends in .gz."""
    if Path(output).suffix.lower() == ".gz":
        chunks = (gzip.compress(chunk, compresslevel=3, mtime=0) for chunk in chunks)
    write_bytes(output, chunks)


def write_json(output: PathLike, content: Any) -> None:
    """Write `content` to `output` as indented JSON, with NaN as null."""
    write_text(output, [msgspec.json.format(msgspec.json.encode(content), indent=1), b"\n"])
