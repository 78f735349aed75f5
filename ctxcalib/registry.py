"""The rescorers and frameworks, by name. They are imported on first use, so that `--help` needs no torch."""

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from ctxcalib.errors import InputError


class Registry:
    """Maps names to objects. Other packages add to it with `register`, or with an entry point in `ctxcalib.<kind>s`."""

    def __init__(self, kind: str, import_paths: dict[str, str]) -> None:
        """`import_paths` has the built-in entries, each as "module:attribute"."""
        self._kind = kind
        self._entries: dict[str, Any] = dict(import_paths)

    def register(self, name: str, entry: Any) -> None:
        """Add `entry`, an object or its "module:attribute" path, under a `name` that is not yet in use."""
        if name in self._entries:
            raise ValueError(f"a {self._kind} named {name!r} is already registered")
        self._entries[name] = entry

    def list_names(self) -> list[str]:
        return [*self._entries, *(name for name in self._find_entry_points() if name not in self._entries)]

    def get(self, name: str) -> Any:
        entry = self._entries.get(name) or self._find_entry_points().get(name)
        if entry is None:
            raise InputError(
                f"no {self._kind} named {name!r} is registered; use one of {', '.join(self.list_names())}, "
                "or install the package that provides it"
            )
        return resolve_name(entry) if isinstance(entry, str) else entry

    def _find_entry_points(self) -> dict[str, str]:
        return {point.name: point.value for point in entry_points(group=f"ctxcalib.{self._kind}s")}


RESCORERS = Registry(
    "rescorer",
    {
        "context": "ctxcalib.modeling.rescorers.context:ContextRescorer",
        "cnn": "ctxcalib.modeling.rescorers.cnn:CnnRescorer",
        "none": "ctxcalib.modeling.rescorers.identity:IdentityRescorer",
    },
)
