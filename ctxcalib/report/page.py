"""Template rendering and inline thumbnails, for both pages."""

import base64
import io
import logging
from typing import Any
from weakref import WeakSet

import jinja2
import PIL.Image

from ctxcalib import __version__
from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike, write_text
from ctxcalib.io.image_reader import ImageReader

logger = logging.getLogger("ctxcalib")

_MAX_THUMBNAIL_SIDE = 640
# A wrong image directory would otherwise give one warning per image.
_readers_with_warning: WeakSet[ImageReader] = WeakSet()


def write_page(path: PathLike, template: str, **values: Any) -> None:
    """Render a template, with autoescaping.

    Args:
        path: the output file.
        template: a file name under `templates/`.
        values: the template's variables.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ctxcalib.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(version=__version__, **values)
    write_text(path, [page.encode(errors="replace")])


def read_page_image(reader: ImageReader | None, index: int) -> PIL.Image.Image | None:
    """Read an image in the orientation in which it was annotated, without its metadata.

    Args:
        reader: the dataset's images, if there are any.
        index: the image's index in `reader`.

    Returns:
        None if the image cannot be read. A warning is logged for the first such image of `reader`.
    """
    if reader is None:
        return None
    try:
        pixels = reader.read(index)
    except InputError as error:
        if reader not in _readers_with_warning:
            _readers_with_warning.add(reader)
            logger.warning("the page shows only the boxes of images that cannot be read; the first error: %s", error)
        return None
    return PIL.Image.fromarray(pixels.permute(1, 2, 0).cpu().byte().numpy())


def encode_thumbnail(image: PIL.Image.Image, quality: int = 60) -> str:
    """Return a JPEG data URL of `image`, reduced to at most `_MAX_THUMBNAIL_SIDE` pixels."""
    thumbnail = image.copy()
    thumbnail.thumbnail((_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=quality)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
