"""Makes a picture of the top of a run's report: python docs/screenshot.py RUN docs/pictures/report.png"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("picture", type=Path)
parser.add_argument("--scheme", choices=("light", "dark"), default="light")
parser.add_argument("--size", type=int, nargs=2, default=(1180, 1120), metavar=("WIDTH", "HEIGHT"))
given = parser.parse_args()

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-quic", "--disable-gpu"]
    )
    page = browser.new_page(viewport={"width": given.size[0], "height": given.size[1]}, color_scheme=given.scheme)
    page.goto((given.run / "report.html").resolve().as_uri())
    page.screenshot(path=given.picture)
