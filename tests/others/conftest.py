"""Fixtures for the tests of the HTML pages."""

import shutil

import PIL.Image
import pytest

from tests.synthetic import create_coco_dataset, write_json

MARKUP = """</script><img src=x onerror="window.ran=1">{{7*7}}&'"""
LARGE_ID = 2**60 + 1


@pytest.fixture(scope="module")
def browser():
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    context = browser.new_context()
    page = context.new_page()
    page_errors = []
    page.on("pageerror", page_errors.append)
    page.on("console", lambda message: message.type == "error" and page_errors.append(message.text))
    page.on(
        "request",
        lambda request: (
            request.is_navigation_request() or request.url[:5] == "data:" or page_errors.append(request.url)
        ),
    )
    yield page
    assert not page_errors and page.evaluate("window.ran") is None and not page.locator("img").count()
    context.close()


@pytest.fixture(scope="session")
def directory(tmp_path_factory):
    """Every tenth annotation is missing."""
    directory = tmp_path_factory.mktemp("reports")
    content, rows = create_coco_dataset()
    content["categories"][0]["name"] = MARKUP
    del content["annotations"][::10]
    for row in (*content["annotations"], *rows):
        row["image_id"] += LARGE_ID
    for image in content["images"]:
        image |= {"id": image["id"] + LARGE_ID, "file_name": "<img src=x>" + image["file_name"]}
        PIL.Image.new("RGB", (320, 240), "teal").save(directory / image["file_name"])
    write_json(directory / "annotations.json", content)
    write_json(directory / "detections.json", rows)
    return directory
