"""Opening a config in its framework."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from ctxcalib.adapters.common.experiment import Experiment, ExperimentOptions, Split, wrap_errors
from ctxcalib.adapters.frameworks import detect_framework
from ctxcalib.errors import InputError
from ctxcalib.io.datasets import read_image_info


@contextmanager
def open_experiment(
    config: Path,
    checkpoint: str,
    *,
    split: Split,
    tta: bool = False,
    overrides: Sequence[str] = (),
    imports: Sequence[str] = (),
    annotations: Path | None = None,
    images: Path | None = None,
    work_dir: Path | None = None,
) -> Iterator[Experiment]:
    """Build a config's detector and data loader.

    Args:
        config: a config file of any registered framework.
        checkpoint: the path or URL of the detector's weights.
        split: which of the config's datasets to load.
        tta: whether to use test-time augmentation.
        overrides: changes to the config, in the framework's command-line syntax.
        imports: module names or .py files with the user's registrations.
        annotations: a data set that replaces the split's dataset.
        images: the image directory of `annotations`, if its format does not define one.
        work_dir: the directory for the framework's logs and result files; by default a temporary one.

    Yields:
        The experiment, which is valid within the block.
    """
    framework = detect_framework(config)
    if "://" not in checkpoint and not Path(checkpoint).is_file():
        raise InputError(f"the checkpoint {checkpoint} does not exist; check the path")
    if annotations is not None and images is None:
        images = read_image_info(annotations).origin.image_directory
    if (annotations is None) != (images is None):
        raise InputError("--annotations and --images must be used together; pass both")
    if find_spec(framework.package) is None:
        raise InputError(
            f"{config} needs {framework.display_name}, which is not installed; install it, or run `make env`"
        )
    with wrap_errors(f"import {framework.display_name}", "repair its installation, or run `make env`"):
        open_config = resolve_name(framework.opener)
    with ExitStack() as stack:
        for name in imports:
            stack.enter_context(_import_user_module(name))
        # MMEngine keeps its log open, and Windows cannot delete an open file.
        temporary_directory = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="ctxcalib-", ignore_cleanup_errors=True)
        )
        options = ExperimentOptions(
            config=config,
            checkpoint=checkpoint,
            overrides=overrides,
            split=split,
            tta=tta,
            annotations=annotations,
            images=images and images.resolve(),
            work_dir=work_dir or Path(temporary_directory),
            normalized_annotations=Path(temporary_directory, "annotations.json"),
        )
        yield open_config(options)


def get_module_name(name: str) -> str:
    return Path(name).stem if name.endswith(".py") else name


@contextmanager
def _import_user_module(name: str) -> Iterator[None]:
    """Import `name`. Its directory stays on `sys.path` within the block, for lazy imports and loader workers."""
    directory = str(Path(name).resolve().parent if name.endswith(".py") else Path.cwd())
    original_path = sys.path.copy()
    sys.path.insert(0, directory)
    try:
        with wrap_errors(f"import {name}", "pass a module name or a .py file to --import"):
            import_module(get_module_name(name))
        yield
    finally:
        sys.path[:] = original_path
