"""Running a function over many images in chunks, which bounds memory."""

from collections.abc import Callable

from ctxcalib.runtime.progress import track_progress
from ctxcalib.structures import Detections
from ctxcalib.structures.segments import invert_permutation, split_by_cost

# In detections. A CPU is fastest while a chunk fits in its cache, a GPU on large batches.
_CHUNK_SIZES = {"cpu": 6000, "cuda": 500_000}


def apply_in_chunks(function: Callable[[Detections, slice], Detections], detections: Detections) -> Detections:
    """Call `function` on chunks of whole images, and join its results in the order of `detections`.

    Args:
        function: maps a chunk, and the slice of `detections.images` that it holds, to as many rows.
        detections: the rows to process.
    """
    chunk_size = _CHUNK_SIZES.get(detections.device.type, _CHUNK_SIZES["cpu"])
    if len(detections) <= chunk_size:
        return function(detections, slice(None))
    order = detections.image_index.argsort(stable=True)
    counts = detections.count_per_image()
    offsets = [0, *counts.cumsum(0).tolist()]
    results = []
    for images in track_progress(split_by_cost(counts, chunk_size), "rescoring"):
        chunk = detections[order[offsets[images.start] : offsets[images.stop]]]
        chunk = chunk.replace(image_index=chunk.image_index - images.start, images=detections.images[images])
        results.append(function(chunk, images))
    return Detections.concat(results)[invert_permutation(order)].replace(images=detections.images)
