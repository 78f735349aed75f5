"""Editing a pure-Python config, whose classes are lazy imports."""

import sys
from typing import Any

from mmengine.config.lazy import LazyObject


def restore_lazy_imports(node: Any) -> Any:
    """Replace the classes and functions in a config's `node` with lazy imports. Dicts are changed in place.

    Reading a value resolves its import, and a Runner cannot format a config into which that value was written back.
    """
    if isinstance(node, dict):
        # The methods of ConfigDict would resolve the imports.
        for key, value in list(dict.items(node)):
            dict.__setitem__(node, key, restore_lazy_imports(value))
    elif type(node) in (list, tuple):
        return type(node)(map(restore_lazy_imports, node))
    elif callable(node):
        module, name = getattr(node, "__module__", None), getattr(node, "__name__", None)
        if isinstance(module, str) and isinstance(name, str) and getattr(sys.modules.get(module), name, None) is node:
            return LazyObject(module, name)
    return node
