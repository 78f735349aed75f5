"""Editing the XML files of a Pascal VOC data set. Files that are not edited keep their exact bytes."""

from collections.abc import Iterator
from xml.etree import ElementTree

from ctxcalib.audit.editor import Editor
from ctxcalib.io.atomic_write import PathLike, check_output_directory, write_directory
from ctxcalib.io.voc_annotations import VocDataset
from ctxcalib.io.voc_xml import VocFile, set_box, set_child_text
from ctxcalib.structures.categories import Id


class VocEditor(Editor):
    """The output is a directory of XML files. New coordinates are integers, which most readers require."""

    def __init__(self, dataset: VocDataset) -> None:
        self._dataset = dataset
        self._ground_truth = ground_truth = dataset.ground_truth
        self._image_indices = {image.id: index for index, image in enumerate(ground_truth.images)}
        self._class_names = dict(zip(ground_truth.categories.ids, ground_truth.categories.names, strict=True))
        self._edited_files: dict[int, VocFile] = {}

    def add_row(self, image_id: Id, category_id: Id, box: list[float]) -> None:
        element = ElementTree.SubElement(self._get_file(self._image_indices[image_id]).root, "object")
        fields = {"name": self._class_names[category_id], "pose": "Unspecified", "truncated": 0, "difficult": 0}
        for tag, text in fields.items():
            set_child_text(element, tag, text)
        self._write_box(element, box)

    def remove_row(self, index: int) -> None:
        self._get_file(int(self._ground_truth.image_index[index])).root.remove(self._get_element(index))

    def set_category(self, index: int, category_id: Id) -> None:
        set_child_text(self._get_element(index), "name", self._class_names[category_id])

    def set_box(self, index: int, box: list[float]) -> None:
        self._write_box(self._get_element(index), box)

    def write(self, path: PathLike) -> None:
        files = dict(self._encode_files())
        check_output_directory(path, files, [])
        write_directory(path, files.items())

    def _encode_files(self) -> Iterator[tuple[str, bytes]]:
        if class_file := self._dataset.class_file:
            yield class_file.name, class_file.read_bytes()
        for index, path in enumerate(self._dataset.files):
            if file := self._edited_files.get(index):
                ElementTree.indent(file.root, "\t")
            yield path.name, file.encode() if file else path.read_bytes()

    def _write_box(self, element: ElementTree.Element, box: list[float]) -> None:
        x, y, width, height = box
        set_box(element, [x, y, x + width, y + height], self._dataset.first_pixel, decimals=0)

    def _get_file(self, image_index: int) -> VocFile:
        if image_index not in self._edited_files:
            self._edited_files[image_index] = VocFile(self._dataset.files[image_index])
        return self._edited_files[image_index]

    def _get_element(self, index: int) -> ElementTree.Element:
        """An annotation's id is its 1-based position in its file."""
        file = self._get_file(int(self._ground_truth.image_index[index]))
        return file.objects[self._ground_truth.file_ids[index] - 1]
