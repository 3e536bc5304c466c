"""Redraw docs/images/scorecard.png from the known models' page: `python docs/make_scorecard_picture.py`."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import dissonance as dn

PICTURE = Path(__file__).with_name("images") / "scorecard.png"


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 1200}, device_scale_factor=1.5)
        page.goto(dn.scorecard().save(directory).as_uri())
        chart = page.locator(".lead .figure").first.bounding_box()
        page.screenshot(
            path=PICTURE, clip={"x": 0, "y": 0, "width": 900, "height": chart["y"] + chart["height"]}
        )


if __name__ == "__main__":
    main()
