"""Writing the fusion of several results files as COCO results. Shapes: D output rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.coco_results import CocoResults, Row, iterate_result_rows, write_rows
from ctxcalib.io.text_results import ResultsDirectory
from ctxcalib.structures import Detections
from ctxcalib.structures.box_table import OUTPUT_FIELDS


def write_fused_results(
    path: PathLike,
    files: Sequence[CocoResults | ResultsDirectory],
    sources: Sequence[Detections],
    result: Detections,
    origin_rows: Tensor,
) -> None:
    """Write each row of `result` with the other fields of the row that it comes from.

    Args:
        path: the output file.
        files, sources: each source's reader, and what it read.
        result: D rows.
        origin_rows: (D,) ascending indices into the concatenated `sources`.
    """

    def generate_chunks() -> Iterator[list[Row]]:
        start = 0
        for file, source in zip(files, sources, strict=True):
            is_from_source = (origin_rows >= start) & (origin_rows < start + len(source))
            source_result = result[is_from_source]
            source_result = source_result.replace(background=None) if len(files) > 1 else source_result
            rows = origin_rows[is_from_source] - start
            start += len(source)
            if isinstance(file, ResultsDirectory):
                yield from iterate_result_rows(source_result)
            elif len(rows):
                yield from _rewrite_rows(file, source.replace(background=None), source_result, rows)

    write_rows(path, generate_chunks())


def _rewrite_rows(file: CocoResults, source: Detections, result: Detections, rows: Tensor) -> Iterator[list[Row]]:
    """Yield the `rows` of `file`, with the values of `result`."""
    positions = torch.zeros_like(source.labels).index_put((rows,), torch.arange(len(rows)))
    columns = {name: column[positions] for name, column in result.get_columns().items() if name in OUTPUT_FIELDS}
    is_kept = torch.isin(torch.arange(len(source)), rows)
    for chunk in file.iterate_rows(source, source.replace(**columns), is_kept):
        for row in chunk:
            # A results file has this in every row or in none, and it describes one source's score.
            row.pop("background_score", None)
        yield chunk
