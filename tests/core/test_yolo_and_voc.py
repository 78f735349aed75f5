"""YOLO and Pascal VOC files give the results of the same synthetic data in COCO files."""

import json
from xml.etree import ElementTree

import msgspec
import PIL.Image
import pytest
import torch

import ctxcalib
from tests.synthetic import (
    IDS,
    NAMES,
    count_offered_train_images,
    create_coco_dataset,
    run_cli,
    run_cli_expecting_error,
    save_backbone,
    write_json,
)

SIZE = torch.tensor([320, 240, 320, 240], dtype=torch.float64)


def write_file(path, text, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, **options)
    return path


def format_yolo_line(row, as_polygon=False):
    x, y, width, height = (torch.tensor(row["bbox"], dtype=torch.float64) / SIZE).tolist()
    values = [x + width / 2, y + height / 2, width, height]
    if as_polygon:
        values = [x, y + height / 2, x + width / 2, y, x + width, y + height]
    return " ".join(map(str, [IDS.index(row["category_id"]), *values, *([row["score"]] if "score" in row else [])]))


def format_voc_file(rows, width=320):
    objects = ""
    for row in rows:
        x, y, box_width, height = row["bbox"]
        edges = zip(("xmin", "ymin", "xmax", "ymax"), (x + 1, y + 1, x + box_width, y + height), strict=True)
        box = "<bndbox>" + "".join(f"<{tag}>{value}</{tag}>" for tag, value in edges) + "</bndbox>"
        part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
        score = f"<confidence>{row['score']}</confidence>" if "score" in row else ""
        objects += f"<object><name>{NAMES[IDS.index(row['category_id'])]}</name>{part}{box}{score}</object>"
    size = f"<size><width>{width}</width><height>240</height></size>"
    return f"<annotation><filename>old name.png</filename>{size}{objects}</annotation>"


class Dataset:
    """The images of `files.new_annotations` in every format."""

    def __init__(self, root, content=None):
        self.root = root
        self.content, self.rows = create_coco_dataset(60, seed=1, prefix="new")
        self.content = content or self.content
        self.stems = {image["id"]: image["file_name"][:-4] for image in self.content["images"]}
        (root / "valid" / "images").mkdir(parents=True)
        for stem in self.stems.values():
            PIL.Image.new("RGB", (320, 240)).save(root / "valid" / "images" / f"{stem}.jpg")
        (root / "voc").mkdir()
        (root / "voc" / "JPEGImages").symlink_to(root / "valid" / "images")
        self.config = write_file(root / "data.yaml", f"val: ../valid/images\nnc: 4\nnames: {list(NAMES)}\n")
        self.write_yolo("valid/labels", self.content["annotations"])
        self.write_voc("voc/Annotations", self.content["annotations"])
        write_file(root / "voc" / "classes.txt", "\n".join(NAMES))
        self.yolo_results = self.write_yolo("predict/labels", self.rows)

    def write_per_image(self, name, rows, suffix, format_rows):
        for image_id, stem in self.stems.items():
            write_file(
                self.root / name / f"{stem}{suffix}", format_rows([r for r in rows if r["image_id"] == image_id])
            )
        return self.root / name

    def write_yolo(self, name, rows, as_polygon=False, line_end="\n"):
        return self.write_per_image(
            name, rows, ".txt", lambda rows: "".join(format_yolo_line(row, as_polygon) + line_end for row in rows)
        )

    def write_voc(self, name, rows):
        return self.write_per_image(name, rows, ".xml", format_voc_file)

    def write_devkit(self):
        for id_, name in zip(IDS, NAMES, strict=True):
            rows = [(self.stems[r["image_id"]], r["score"], *r["bbox"]) for r in self.rows if r["category_id"] == id_]
            lines = (f"{stem} {score} {x + 1} {y + 1} {x + w} {y + h}\n" for stem, score, x, y, w, h in rows)
            write_file(self.root / "devkit" / f"comp4_det_test_{name}.txt", "".join(lines))
        return self.root / "devkit"

    def write_ultralytics(self, first, rows=None):
        rows = [
            row | {"image_id": self.stems[row["image_id"]], "category_id": first + IDS.index(row["category_id"])}
            for row in rows or self.rows
        ]
        return write_json(self.root / "predictions.json", rows)


@pytest.fixture
def dataset(tmp_path):
    return Dataset(tmp_path / "data set")


RESULT_WRITERS = {
    "yolo": lambda dataset: dataset.yolo_results.parent,
    "yolo with track ids": lambda dataset: dataset.write_yolo("track", dataset.rows, line_end=" 7\r\n\r\n"),
    "ultralytics from 0": lambda dataset: dataset.write_ultralytics(0),
    "ultralytics from 1": lambda dataset: dataset.write_ultralytics(1),
    "devkit": Dataset.write_devkit,
    "xml": lambda dataset: dataset.write_voc("xml", dataset.rows),
}


@pytest.mark.parametrize("name", RESULT_WRITERS)
def test_apply_keeps_the_format_and_gives_the_coco_result(name, dataset, files, tmp_path):
    results = RESULT_WRITERS[name](dataset)
    calibrator = ctxcalib.Calibrator.load(files.model, min_recall=0.8)
    calibrator.pipeline.rescorer.correction_scales.fill_(1)
    calibrator.save(tmp_path / "model")
    expected = calibrator(ctxcalib.read_detections(files.new_detections, files.new_annotations))
    expected_metrics = ctxcalib.evaluate(files.new_annotations, expected[calibrator.kept(expected)])
    output = tmp_path / f"output{results.suffix}"
    for annotations in (dataset.config, dataset.root / "voc"):
        run_cli("apply", tmp_path / "model", results, "--image-info", annotations, "-o", output, "--min-recall", "0.8")
        assert output.is_dir() == results.is_dir()
        assert ctxcalib.evaluate(annotations, output)["AP"] == pytest.approx(expected_metrics["AP"], abs=0.1)
    if name.startswith("ultralytics"):
        keys = {(row["image_id"], row["category_id"]) for row in json.loads(output.read_text())}
        assert keys < {(row["image_id"], row["category_id"]) for row in json.loads(results.read_text())}
    if name == "yolo with track ids":
        assert {line.split()[6] for path in output.iterdir() for line in path.read_text().splitlines()} == {"7"}


def test_report_explains_yolo_text_results(dataset, files, tmp_path, capsys):
    run_cli("apply", files.model, dataset.yolo_results, "--image-info", dataset.config, "-o", tmp_path / "better")
    results = dataset.yolo_results, tmp_path / "better"
    run_cli("eval", dataset.config, *results, "--model", files.model, "--report", tmp_path / "report.html")
    assert "reproduce" not in capsys.readouterr().err and "Fit summary" in (tmp_path / "report.html").read_text()


def test_every_spelling_of_a_data_set_gives_one_ap(dataset, files):
    root = dataset.root
    expected = ctxcalib.evaluate(files.new_annotations, files.new_detections)["AP"]
    write_file(root / "list.txt", "".join(f"./valid/images/{stem}.jpg\n" for stem in dataset.stems.values()))
    names = "names:\n" + "".join(f"  {index}: {name}\n" for index, name in enumerate(NAMES))
    sources = [
        *(root / name for name in ("", "valid", "valid/labels", "valid/images", "voc/Annotations")),
        write_file(root / "colab.yaml", f"path: /content/old\nval: [valid/images]\ntest:\n{names}"),
        write_file(root / "windows.yml", f"val: C:\\old\\valid\\images\n{names}", encoding="utf-16"),
        str(write_file(root / "other.yaml", f"val: missing\ntest: list.txt\n{names}")) + ":test",
        write_file(root / "voc/ImageSets/Main/goal_val.txt", "".join(f"{s} -1\n" for s in dataset.stems.values())),
        files.new_annotations,
    ]
    for source in sources:
        assert ctxcalib.evaluate(source, dataset.yolo_results)["AP"] == pytest.approx(expected, abs=1e-3), source

    dataset.write_yolo("valid/labels", dataset.content["annotations"], as_polygon=True)
    polygons = dataset.write_yolo("segment", dataset.rows, as_polygon=True)
    assert ctxcalib.evaluate(dataset.config, polygons)["AP"] == pytest.approx(expected, abs=1e-3)


def test_labels_apart_from_their_images_and_images_without_a_data_set(dataset, files, tmp_path):
    labels = (dataset.root / "valid" / "labels").rename(tmp_path / "exported")
    write_file(labels / "classes.txt", "\n".join(NAMES))
    assert "--images" in run_cli_expecting_error("eval", labels, dataset.yolo_results)
    images = dataset.root / "valid" / "images"
    assert ctxcalib.read_annotations(labels, images).categories.names == NAMES
    assert "no labels" in run_cli_expecting_error("eval", dataset.config, dataset.yolo_results)

    dataset.config.unlink()
    run_cli("apply", files.model, dataset.yolo_results, "--images", images, "-o", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())
    assert len(rows) == len(dataset.rows) and rows[0]["image_id"] == "new0001" and "probability" in rows[0]

    # The detector's index 0 is this model's second class.
    content = files.content | {"categories": [{"id": 0, "name": "root"}, *files.content["categories"]]}
    ctxcalib.fit(write_json(tmp_path / "roboflow.json", content), files.detections, method="none").save(
        tmp_path / "model"
    )
    arguments = tmp_path / "model", dataset.yolo_results, "--images", images, "-o", tmp_path / "out.json"
    assert "classes.txt" in run_cli_expecting_error("apply", *arguments)


def test_class_names_stay_text_and_exif_rotation_sets_the_size(dataset):
    write_file(dataset.config, "val: valid/images\nnames: [no, 007, 1.0, null]\n")
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("RGB", (240, 320)).save(dataset.root / "valid/images/new0001.jpg", exif=exif)
    ground_truth = ctxcalib.read_annotations(dataset.config)
    assert ground_truth.categories.names == ("no", "007", "1.0", "null") and ground_truth.images[0][1:3] == (320, 240)


def test_class_numbers_that_fit_both_conventions_are_decided_by_the_labels(dataset, files, tmp_path):
    rows = [row for row in dataset.rows if row["category_id"] in IDS[1:3]]
    for first in (0, 1):
        detections = ctxcalib.read_detections(dataset.write_ultralytics(first, rows), dataset.config)
        assert detections.labels.tolist() == [IDS.index(row["category_id"]) for row in rows]
    (dataset.root / "valid" / "labels").rename(tmp_path / "moved")
    arguments = (
        files.model,
        dataset.root / "predictions.json",
        "--image-info",
        dataset.config,
        "-o",
        tmp_path / "o.json",
    )
    assert "class numbers are ambiguous" in run_cli_expecting_error("apply", *arguments)


def test_voc_class_order_is_not_guessed_wrongly(dataset):
    (dataset.root / "voc" / "classes.txt").unlink()
    assert "not in alphabetical order" in run_cli_expecting_error("eval", dataset.root / "voc", dataset.yolo_results)
    assert ctxcalib.evaluate(dataset.root / "voc", dataset.write_devkit())["AP"] > 50


def test_voc_difficult_objects_and_sizes_of_zero(dataset):
    text = format_voc_file(dataset.content["annotations"][:1], width=0).replace(
        "<part>", "<difficult>1</difficult><part>"
    )
    write_file(dataset.root / "voc/Annotations/new0001.xml", text)
    ground_truth = ctxcalib.read_annotations(dataset.root / "voc")
    assert ground_truth.images[0][1:4] == (320, 240, "new0001.jpg") and ground_truth.crowd.nonzero().tolist() == [[0]]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("predict/labels/new0002.txt", "\n0 0.5 0.5 0.1 0.1", "new0002.txt, line 2: it has no confidence"),
        ("predict/labels/new0002.txt", "0 0,5 0,5 0,1 0,1 0,9", "'0,5'"),
        ("predict/labels/new0002.txt", "7 0.5 0.5 0.1 0.1 0.9", "do not fit the data set's 4 classes"),
        ("predict/labels/other.txt", "0 0.5 0.5 0.1 0.1 0.9", "data.yaml:test"),
        ("valid/labels/new0002.txt", "0 160 120 30 30", "line 1: its coordinates are not fractions"),
        ("valid/labels/new0002.txt", "goal 0.5 0.5 0.1 0.1", "line 1: it does not start with a class index"),
        ("valid/labels/new0002.txt", "4 0.5 0.5 0.1 0.1", "line 1: its class index is past the 4 classes"),
        ("valid/labels/new0002.txt", "0 0.5 0.5", "line 1: it has the wrong number of values"),
        ("valid/labels/new0002.txt", "0 0.5 0.5 0.1 0.1 0.9", "as predictions do"),
        ("data.yaml", "train: valid/images", "has no `val` split"),
        ("data.yaml", "val: [", "is not a YOLO data set"),
        ("data.yaml", "val: test/images", "cannot find 'test/images'"),
    ],
)
def test_malformed_files_are_named(dataset, name, text, expected):
    write_file(dataset.root / name, text)
    assert expected in run_cli_expecting_error("eval", dataset.config, dataset.yolo_results)


def test_output_directory_replaces_neither_inputs_nor_other_files(dataset, files, tmp_path):
    arguments = "apply", files.model, dataset.yolo_results, "--image-info", dataset.config, "-o"
    for directory in (dataset.yolo_results, dataset.root / "valid" / "labels"):
        assert "also an input" in run_cli_expecting_error(*arguments, directory)
    label_file = dataset.yolo_results / "new0001.txt"
    assert "also an input" in run_cli_expecting_error(
        "eval", dataset.config, dataset.root / "predict", "--json", label_file
    )
    write_file(tmp_path / "output" / "notes.txt", "")
    assert "holds other files" in run_cli_expecting_error(*arguments, tmp_path / "output")


@pytest.mark.usefixtures("short_head_training")
def test_image_head_takes_the_configs_training_split(dataset, tmp_path):
    Dataset(tmp_path / "train", create_coco_dataset(70, seed=5, prefix="new")[0])
    for index, path in enumerate(sorted((tmp_path / "train/valid/images").iterdir())):
        PIL.Image.effect_noise((8, 6), 80 + index).resize((320, 240)).save(path)
    write_file(dataset.config, dataset.config.read_text() + f"train: {tmp_path}/train/valid/images\n")
    options = "--backbone", save_backbone(tmp_path / "backbone"), "--image-side", "64", "-o", tmp_path / "model"
    run_cli("fit", dataset.config, dataset.yolo_results, "--use-images", *options)
    assert count_offered_train_images(ctxcalib.Calibrator.load(tmp_path / "model").summary()) == 70
    run_cli("apply", tmp_path / "model", dataset.yolo_results, "--image-info", dataset.config, "-o", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 60


@pytest.mark.parametrize("name", ["boxes", "polygons", "voc"])
def test_correct_writes_the_audited_format(name, tmp_path):
    content, _ = create_coco_dataset(60, seed=1, prefix="new")
    expected = [dict(row) for row in content["annotations"]]
    del content["annotations"][0]
    content["annotations"].append(expected[-1] | {"bbox": [50, 50, 0, 20]})
    dataset = Dataset(tmp_path / "data", content)
    dataset.write_yolo("valid/labels", content["annotations"], name == "polygons")
    source = dataset.root / "voc" if name == "voc" else dataset.config
    ground_truth = ctxcalib.read_annotations(source)
    findings = ctxcalib.audit_annotations(source, dataset.yolo_results).findings
    assert findings[0].kind == "invalid_box" and findings[0].file_name == "new0060.jpg"
    selected = [findings[0], next(item for item in findings if item.kind == "missing" and item.image_id == "new0001")]
    expected[0]["bbox"] = selected[1].bbox
    for row, suggestion in ((5, {"action": "move", "bbox": [10, 20, 30, 40]}), (9, {"action": "relabel"})):
        fields = ctxcalib.audit.findings.identify_annotation(ground_truth, row)
        label = (int(ground_truth.labels[row]) + 1) % 4
        suggestion["category_id"] = ground_truth.categories.ids[label]
        selected.append(fields | {"kind": "bad_box", "score": 1, "reason": "", "suggestion": suggestion})
        expected[row + 1] |= {"bbox": suggestion["bbox"]} if row == 5 else {"category_id": IDS[label]}
    decisions = [{"decision": "accept", "finding": msgspec.to_builtins(finding)} for finding in selected]
    run_cli("correct", source, write_json(tmp_path / "d.json", {"decisions": decisions}), "-o", tmp_path / "corrected")

    actual = ctxcalib.read_annotations(tmp_path / "corrected", dataset.root / "valid" / "images")
    reference = ctxcalib.read_annotations(write_json(tmp_path / "expected.json", content | {"annotations": expected}))
    actual, reference = (table[table.argsort_by_content()] for table in (actual, reference))
    assert torch.equal(actual.labels, reference.labels) and actual.categories.names == NAMES
    torch.testing.assert_close(actual.boxes, reference.boxes, atol=0.5 if name == "voc" else 0.01, rtol=0)
    (untouched,) = (tmp_path / "corrected").glob("new0030.*")
    original_directory = dataset.root / ("voc/Annotations" if name == "voc" else "valid/labels")
    assert untouched.read_bytes() == (original_directory / untouched.name).read_bytes()
    if name == "voc":
        assert ElementTree.parse(tmp_path / "corrected" / "new0001.xml").findtext("object/part/name") == "head"
    if name == "polygons":
        assert all(len(line.split()) > 5 for line in (tmp_path / "corrected/new0001.txt").read_text().splitlines())
