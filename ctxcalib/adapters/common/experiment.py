"""The interface between the commands and a framework: a config and its checkpoint, ready to run."""

import io
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from ctxcalib.adapters.common.collecting import DetectionCollector
from ctxcalib.adapters.common.comparison import EvaluationResult
from ctxcalib.errors import InputError
from ctxcalib.runtime.progress import track_progress

logger = logging.getLogger("ctxcalib")

Split = Literal["train", "val", "test"]


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions:
    """The command line's description of an experiment.

    Attributes:
        annotations: a COCO file that replaces the split's dataset.
        images: the image directory of `annotations`.
        work_dir: the directory for the framework's logs and result files.
        normalized_annotations: the path for the copy of `annotations` that the framework reads.
    """

    config: Path
    checkpoint: str
    overrides: Sequence[str]
    split: Split
    tta: bool
    annotations: Path | None
    images: Path | None
    work_dir: Path
    normalized_annotations: Path


class Experiment(Protocol):
    """A config that a framework has loaded.

    Attributes:
        collector: the detector, with the hook attached and its checkpoint loaded, and the requested dataset.
        fit_options: the options of the config's training hook.
        annotation_files: the annotation files that the config names.
    """

    collector: DetectionCollector
    fit_options: dict[str, Any]
    annotation_files: list[Any]

    def test(self, max_detections: int | None) -> EvaluationResult:
        """Run the framework's test loop with the evaluator wrapper, whose box AP is limited to `max_detections`."""


class ProgressLoader:
    """A data loader wrapper that displays a progress bar."""

    def __init__(self, batches: Collection[Any]) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(track_progress(self._batches, "running the detector", len(self)))


@contextmanager
def wrap_errors(action: str, remedy: str) -> Iterator[None]:
    """Convert any exception to `InputError`: the frameworks raise arbitrary types for a bad config or file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot {action}: {type(error).__name__}: {error}; {remedy}") from error


@contextmanager
def wrap_checkpoint_errors(checkpoint: str) -> Iterator[None]:
    """Like `wrap_errors`, for a block that loads `checkpoint`."""
    with wrap_errors(f"load {checkpoint}", "pass a checkpoint that matches this config"):
        try:
            yield
        except Exception as error:
            # A file that is no checkpoint also fails under `weights_only`, but because of an unsupported operand.
            if not re.search("weights_only.*Unsupported (global|class)", str(error), re.DOTALL):
                raise
            raise InputError(
                f"cannot load {checkpoint}: it contains pickled objects other than tensors, which PyTorch refuses "
                "under weights_only=True; if you trust the file, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
            ) from error


def wrap_evaluator_errors() -> AbstractContextManager:
    """Like `wrap_errors`, for a block that builds the config's evaluator."""
    return wrap_errors("build the config's evaluator", "install what it needs, fix the config, or add --import")


def warn_about_unused_evaluator(evaluator_type: Any) -> None:
    logger.warning(
        "the config's %s is not run, since it is configured for another dataset than this one",
        getattr(evaluator_type, "__name__", evaluator_type),
    )


def suppress_stdout() -> AbstractContextManager:
    """Discard pycocotools' prints. The frameworks' loggers keep the real stdout, so their warnings still show."""
    return redirect_stdout(io.StringIO())
