"""Reading and editing one Pascal VOC XML file. Boxes are corners in pixels, from 0."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ctxcalib.errors import InputError
from ctxcalib.runtime import limits

_EDGE_TAGS = ("xmin", "ymin", "xmax", "ymax")
SCORE_TAGS = ("score", "confidence", "probability")


class VocObject(NamedTuple):
    """`box` is as written, and NaN where an edge is missing. `score` is NaN in annotations."""

    name: str
    box: list[float]
    is_difficult: bool
    score: float


class VocFile:
    """Attributes:
    objects: the `object` elements. Their `part` elements, such as a person's head, are not objects.
    """

    def __init__(self, path: Path) -> None:
        limits.require_at_most(path.stat().st_size, limits.MAX_XML_BYTES, f"bytes in {path}", "give one file per image")
        self.path = path
        try:
            parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
            self.root = ElementTree.parse(path, parser).getroot()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise InputError(f"{path} is not valid XML: {error}; correct it, and save it as UTF-8") from error
        if self.root.tag.lower() != "annotation":
            raise InputError(f"{path} has the root element <{self.root.tag}>; expected Pascal VOC's <annotation>")
        self.objects = self.root.findall("object")

    def get_size(self) -> tuple[float, float]:
        """Return the width and the height, or NaN twice. LabelImg writes 0 for an image that it cannot decode."""
        width, height = (self._parse_number(self.root, f"size/{tag}") for tag in ("width", "height"))
        return (width, height) if 0 < width < 1e9 and 0 < height < 1e9 else (math.nan, math.nan)

    def parse_objects(self) -> list[VocObject]:
        objects = []
        for number, element in enumerate(self.objects, 1):
            if not (name := element.findtext("name", "").strip()):
                raise InputError(f"{self.path}: object {number} has no <name>; give it its class")
            box = [self._parse_number(element, f"bndbox/{tag}") for tag in _EDGE_TAGS]
            is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
            objects.append(VocObject(name, box, is_difficult, self._parse_number(element, get_score_tag(element))))
        return objects

    def encode(self) -> bytes:
        return ElementTree.tostring(self.root, "utf-8") + b"\n"

    def _parse_number(self, parent: Element, tag: str) -> float:
        text = parent.findtext(tag, "").strip()
        try:
            return float(text or math.nan)
        except ValueError as error:
            raise InputError(f"{self.path}: <{tag}> is {text!r}; expected a number") from error


def get_score_tag(element: Element) -> str:
    return next((tag for tag in SCORE_TAGS if element.find(tag) is not None), SCORE_TAGS[0])


def set_child_text(parent: Element, tag: str, text: object) -> None:
    """Set the text of the child `tag`, which is created if necessary."""
    _find_or_add_child(parent, tag).text = str(text)


def set_box(element: Element, box: Sequence[float], first_pixel: int, decimals: int) -> None:
    """Write `box` into an `object` element, in a file whose top left pixel has the coordinate `first_pixel`."""
    for tag, value, offset in zip(_EDGE_TAGS, box, (first_pixel, first_pixel, 0, 0), strict=True):
        set_child_text(_find_or_add_child(element, "bndbox"), tag, f"{value + offset:.{decimals}f}")


def _find_or_add_child(parent: Element, tag: str) -> Element:
    child = parent.find(tag)
    return ElementTree.SubElement(parent, tag) if child is None else child
