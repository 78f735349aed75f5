"""The `difficult` flags of a VOC dataset, which Detectron2's loader drops."""

import os
from collections.abc import Sequence
from xml.etree import ElementTree

from detectron2.data import MetadataCatalog
from detectron2.utils.file_io import PathManager

from ctxcalib.adapters.common.ground_truth import Annotation, ImageRecord

# Detectron2's loader subtracts these from the file's 1-based coordinates.
_EDGE_OFFSETS = {"xmin": 1, "ymin": 1, "xmax": 0, "ymax": 0}


def is_voc_dataset(name: str) -> bool:
    """Return whether dataset `name` has the metadata that `register_pascal_voc` sets."""
    return all(MetadataCatalog.get(name).get(key) is not None for key in ("dirname", "split", "year"))


def mark_difficult_objects(name: str, records: Sequence[ImageRecord], class_names: Sequence[str]) -> list[ImageRecord]:
    """Return the `records` of VOC dataset `name`, with `crowd` set for the objects that are `difficult` in the XML."""
    directory = PathManager.get_local_path(os.path.join(MetadataCatalog.get(name).dirname, "Annotations/"))
    return [
        record._replace(
            annotations=_mark_annotations(
                record.annotations, os.path.join(directory, f"{record.fields['image_id']}.xml"), class_names
            )
        )
        for record in records
    ]


def _mark_annotations(rows: Sequence[Annotation], path: str, class_names: Sequence[str]) -> Sequence[Annotation]:
    if not os.path.isfile(path):
        return rows
    difficult_objects = {
        (
            node.findtext("name"),
            *(float(node.findtext(f"bndbox/{edge}", "nan")) - offset for edge, offset in _EDGE_OFFSETS.items()),
        )
        for node in ElementTree.parse(path).findall("object")
        if (node.findtext("difficult") or "").strip() == "1"
    }
    return [
        row._replace(crowd=True) if (class_names[row.label], *row.box) in difficult_objects else row for row in rows
    ]
