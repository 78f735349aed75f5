import PIL.Image
import pytest

from ctxcalib import Image, InputError
from ctxcalib.io.image_paths import resolve_file_names
from ctxcalib.io.image_reader import ImageReader


@pytest.fixture
def image_directory(tmp_path):
    for name in ("images/a.png", "images/day/a.png", "images/b.png", "private/x.png", "private/shared/c.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (4, 4), "red").save(tmp_path / name)
    (tmp_path / "images/link").symlink_to(tmp_path / "private/shared")
    (tmp_path / "images/link.png").symlink_to(tmp_path / "private/shared/c.png")
    return tmp_path / "images"


@pytest.mark.parametrize(
    "file_name", ["../private/x.png", "..\\private\\x.png", "{}/private/x.png", "link/../x.png", "", "day", "a\0.png"]
)
def test_files_outside_the_directory_are_not_read(file_name, image_directory, tmp_path):
    image = Image(1, 4, 4, file_name.format(tmp_path))
    with pytest.raises(InputError, match="cannot find the image"):
        ImageReader([image], image_directory).read(0)
    with pytest.raises(InputError, match="cannot find the image"):
        resolve_file_names(image_directory, [image.file_name])


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("link/c.png", "link/c.png"),
        ("link.png", "link.png"),
        ("{}/images/day/a.png", "day/a.png"),
        ("day/../b.png", "b.png"),
        ("..\\..\\media\\upload\\4\\b.png", "b.png"),
        ("C:\\data\\day\\a.png", "day/a.png"),
        ("/other/machine/a.png", "a.png"),
    ],
)
def test_the_longest_suffix_under_the_directory_is_used(file_name, expected, image_directory, tmp_path):
    image = Image(1, 4, 4, file_name.format(tmp_path))
    assert resolve_file_names(image_directory, [image.file_name]) == [expected]
    assert ImageReader([image], image_directory).read(0)[:, 0, 0].tolist() == [255, 0, 0]


def test_a_suffix_of_two_names_is_ambiguous(image_directory):
    assert resolve_file_names(image_directory, ["a.png", "/old/day/a.png"]) == ["a.png", "day/a.png"]
    for other_name in ("video1/b.png", "b.png"):
        with pytest.raises(InputError, match=r"2 file names end in 'b\.png'"):
            resolve_file_names(image_directory, ["video0/b.png", other_name])


def test_complete_paths_of_a_framework_data_set_are_trusted(image_directory, tmp_path):
    image = Image(1, 4, 4, str(tmp_path / "private/x.png"))
    assert ImageReader([image], "").read(0).shape == (3, 4, 4)
