import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver


@contextmanager
def opened(path):
    """A local file, in Debian's Chromium."""
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        missing = pytest.fail if os.environ.get("PYZSL_REQUIRE_TOOLS") else pytest.skip
        missing("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "disable-background-networking",
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        page.get(path.resolve().as_uri())
        yield page
