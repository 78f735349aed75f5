"""Safetensors files with a typed JSON header: models and saved detections. Loading executes nothing."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike, write_bytes

Header = TypeVar("Header")

_FIELD_PREFIX = "header."


class _VersionHeader(msgspec.Struct):
    format_version: int


def save_tensors(
    path: PathLike, kind: str, header: msgspec.Struct, tensors: dict[str, Tensor], large_fields: Sequence[str] = ()
) -> None:
    """Write a safetensors file atomically.

    Args:
        path: the output file.
        kind: the file type, such as "model", which names the metadata key.
        header: stored as JSON under that key.
        tensors: by name, on any device.
        large_fields: fields of `header` whose JSON is stored as a tensor: safetensors limits its header to 100 MB.
    """
    cpu_tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    fields = msgspec.structs.asdict(header)
    for name in large_fields:
        text = bytearray(msgspec.json.encode(fields.pop(name)))
        cpu_tensors[_FIELD_PREFIX + name] = torch.frombuffer(text, dtype=torch.uint8)
    write_bytes(path, [safetensors.torch.save(cpu_tensors, {f"ctxcalib.{kind}": msgspec.json.encode(fields).decode()})])


def load_tensors(
    path: PathLike,
    kind: str,
    header_type: type[Header],
    max_version: int,
    migrate: Callable[[dict[str, Any], dict[str, Tensor]], None] | None = None,
) -> tuple[Header, dict[str, Tensor]]:
    """Read a file that `save_tensors` wrote.

    Args:
        path: the file.
        kind: the expected file type.
        header_type: the type to decode the header as.
        max_version: the highest supported `format_version`.
        migrate: updates the header's dict and the tensors of an older format in place.

    Returns:
        The header, and the CPU tensors by name.
    """
    if not Path(path).is_file():
        raise InputError(f"the {kind} file {path} does not exist; check the path")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get(f"ctxcalib.{kind}")
            if text is None:
                raise InputError(f"{path} is a safetensors file but no ctxcalib {kind}; check the path")
            version = msgspec.json.decode(text, type=_VersionHeader).format_version
            if version > max_version:
                raise InputError(f"{path} has format {version} and this release reads {max_version}; upgrade ctxcalib")
            names = file.keys()
            metadata = msgspec.json.decode(text)
            tensors = {name: file.get_tensor(name) for name in names}
        for name in [name for name in tensors if name.startswith(_FIELD_PREFIX)]:
            metadata[name.removeprefix(_FIELD_PREFIX)] = msgspec.json.decode(tensors.pop(name).numpy().data)
        if migrate:
            migrate(metadata, tensors)
        return msgspec.convert(metadata, header_type), tensors
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError) as error:
        raise InputError(f"{path} is damaged or no ctxcalib {kind} ({error}); copy it again or refit") from error
