import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from fibench.cli.main import main
from tests.support.synthetic import B200, solution, trace, write_dataset

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

MARKUP = "</script><!--<b>bold</b><img src=x onerror=document.title='ran'>$x$ &amp;"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # Chromium's sandbox does not start as root.
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, chromium_sandbox=os.getuid() != 0
        )


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    marked = solution(MARKUP, MARKUP, source=f"def run(x):\n    return x  # {MARKUP}\n")
    base, tuned = solution("base", "baseline"), solution("tuned")
    traces = [trace(one, n, ms * n) for one, ms in ((base, 10), (tuned, 2)) for n in (1, 2, 3)]
    traces += [trace(marked, 1, 1), trace(base, 1, 1, hardware=B200)]
    traces += [trace(marked, 2, None, reason="crash", log=f"{'x' * 5 * 2**20}{MARKUP}")]
    write_dataset(root, traces, [base, tuned, marked])
    assert main(["report", "--dataset", str(root), "--html", str(root / "report.html")]) == 0
    return root / "report.html"


@pytest.fixture
def page(browser, report):
    """Opened with no network, and left with no error and no request but its own."""
    context = browser.new_context(offline=True)
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url == report.as_uri() or faults.append(request.url))
    page.goto(report.as_uri())
    yield page
    context.close()
    assert faults == []


def open_board(page):
    page.locator("nav a", has_text="H100").click()
    return page.locator(".card", has_text="Leaderboard")


def test_leaderboards_sort_and_filter_and_the_plots_follow(page):
    expect(page.locator("main h3")).to_have_count(4)
    board = open_board(page)
    names = board.locator(".solution")
    expect(names).to_have_text(["tuned", "base", MARKUP])
    expect(page.locator(".plot .scatterlayer")).to_have_count(3)
    board.get_by_role("button", name="Geomean").dblclick()
    expect(names).to_have_text(["base", "tuned", MARKUP])
    page.get_by_label("Only solutions that pass").check()
    expect(names).to_have_count(2)
    page.get_by_label("Search").fill("TUNE")
    expect(names).to_have_text(["tuned"])
    expect(page.locator(".plot").first.locator(".point")).to_have_count(3)
    page.get_by_label("Search").clear()
    page.get_by_label("Hardware").select_option(B200)
    expect(page.locator("nav a")).to_contain_text(["Overview", "B200"])
    expect(page.locator("nav a")).to_have_count(2)


def test_a_solutions_log_source_and_launches_are_shown_as_text(page, report):
    open_board(page).locator(".solution").last.click()
    details = page.get_by_role("dialog")
    expect(details.locator("h2")).to_have_text(MARKUP)
    expect(details.locator("h3")).to_have_text("RUNTIME_ERROR (crash) on 1 workload")
    for tab, text in (("Logs", MARKUP), ("Source", MARKUP), ("Launches", "scale_kernel")):
        details.get_by_role("tab", name=tab).click()
        expect(details.locator("pre")).to_contain_text(text)
    details.get_by_role("tab", name="Results").click()
    expect(details.locator("tbody tr")).to_contain_text(["PASSED", "RUNTIME_ERROR", "NOT_RUN"])
    page.keyboard.press("Escape")
    page.locator(".plot").first.locator(".point").last.hover(force=True)
    expect(page.locator(".hovertext .name")).to_have_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)
    assert report.stat().st_size < 8 * 2**20, "the long log was not cut"
