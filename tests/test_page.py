"""The HTML leaderboard, in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from made_up import NAMES, cell, failed, ones
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from robench.publish.page import page, usual_tables
from robench.tables.dimensions import located
from robench.tables.view import View

BROWSER, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = [
    pytest.mark.skipif(
        not (os.environ.get("CI_TOOLS") or (BROWSER and DRIVER)), reason="needs chromium and its driver"
    ),
    pytest.mark.filterwarnings("ignore:Glyph"),
]
QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@pytest.fixture
def visit(monkeypatch):
    monkeypatch.setenv("SE_AVOID_STATS", "true")
    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*QUIET.split(), "disable-dev-shm-usage", "window-size=1400,1000", *["no-sandbox"] * as_root):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})

    def open_page(cells, title="Board"):
        Path("page.html").write_text(page(title, usual_tables(cells, View()), located(cells), title), "utf-8")
        browser.get(Path("page.html").absolute().as_uri())
        return browser

    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield open_page
        assert browser.get_log("browser") == []  # no script failed, and nothing was asked of the network


def column(table, place=0):
    cells = table.find_elements(By.CSS_SELECTOR, f"tbody tr:not([hidden]) td:nth-child({place + 1})")
    return [each.get_property("textContent") for each in cells]


def test_it_sorts_and_filters(visit):
    counts = {"low": (9, 9), "high": (100, 20), "masked": (95, 95), "mid": (50, 40)}
    cells = [failed("crashed", "x", attack, ones(0, 100)) for attack in "pq"] + [
        cell(name, "x", attack, ones(count, 100), flags=["zero-gradient"] * (name == "masked"))
        for name, own in counts.items()
        for attack, count in zip("pq", own, strict=True)
    ]
    browser = visit(cells)
    table, *_, listing = browser.find_elements(By.TAG_NAME, "table")
    headings = table.find_elements(By.TAG_NAME, "button")
    assert column(table) == ["mid", "high", "low", "masked", "crashed"]
    headings[2].click()
    assert column(table) == ["high", "masked", "mid", "low", "crashed"]
    headings[2].click()
    assert column(table) == ["low", "mid", "masked", "high", "crashed"]
    headings[0].click()
    assert column(table) == ["crashed", "high", "low", "masked", "mid"]

    browser.find_element(By.ID, "search").send_keys("MASK, mid\n")
    assert column(table) == ["masked", "mid"] and len(column(listing)) == 4
    assert [row.is_displayed() for row in table.find_elements(By.CSS_SELECTOR, "tbody tr")].count(True) == 2
    browser.find_element(By.ID, "unflagged").click()
    Select(browser.find_element(By.NAME, "Attack")).select_by_value("q")
    assert column(table) == ["mid"] and column(listing, 10) == ["40.0 [30.9, 49.8]"]
    widths = [image.get_property("naturalWidth") for image in browser.find_elements(By.TAG_NAME, "img")]
    assert len(widths) == 3 and all(widths)


def test_names_stay_text(visit):
    names = [*NAMES, '"><img src=x onerror=console.error(1)>', "</script><script>console.error(2)</script>"]
    browser = visit([cell(name, names[-2], names[-1]) for name in names], names[-1])
    table, listing = browser.find_elements(By.TAG_NAME, "table")
    assert (
        column(table) == names and browser.title == names[-1] and len(browser.find_elements(By.TAG_NAME, "script")) == 1
    )
    Select(browser.find_element(By.NAME, "Defense")).select_by_index(len(names) - 1)
    assert column(listing, 1) == [names[-2]]
