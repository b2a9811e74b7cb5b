"""Search, filters, pages, the keyboard and the address of report.html."""

import contextlib
import re

import pytest
from playwright.sync_api import expect
from records import a_cell, a_failure, a_test, a_worker, cells_over
from report_page import CAUSES, FIRST, ROWS, SECOND, is_in_sight, listed, press, row_of


def test_search_finds_outcomes_groups_warnings_and_output(page, show):
    def found(words):
        page.fill("#search", words)
        return set(listed(page))

    assert found("CLUE math") == {"test_broken"}
    assert found("crashed") == {"test_aborts"}
    assert found("peers") == {"test_handshake"}
    assert found("is deprecated") == {"test_adds"}
    expect(page.locator("#warnings .card")).to_be_visible()
    assert found("nothing says this") == set()
    expect(page.locator("#tests").get_by_role("status")).to_have_text("No test matches.")
    expect(page.locator("#warnings .card")).to_be_hidden()

    page = show(a_cell(a_test("stuck", "timeout", message="timed out after 5 s"), a_test("fine")))
    assert found("timeout") == {"stuck"}


def test_filters_combine_apply_to_every_list_and_show(show):
    def tests_of(python):
        leak = [{"gauge": "fd", "amount": 1, "text": "a file"}]
        for group in ("ipc", "rest"):
            own = {"group": group, "worker": group, "at": 1}
            yield a_test(f"{python}-{group}", "flaky", leaks=leak, xfail_rule="known", **own)
            yield a_failure(f"{python}-{group}-red", "assert 0", **own)

    cells = cells_over(tests_of, python=["old", "new"])
    for cell in cells:
        cell["workers"] = [a_worker(name, group=name) for name in ("ipc", "rest")]
        cell["notices"] = [f"about {cell['id']}"]
    page = show(*cells)
    press(page, "m-new", "#grid")
    press(page, "ipc", "#grid")
    assert listed(page) == ["new-ipc-red", "new-ipc"]
    assert listed(page, "#causes .member .id") == ["new-ipc-red"]
    for section in ("flaky", "leaks", "known"):
        assert listed(page, f"#{section} .id") == ["new-ipc"]
        assert page.text_content(f"#{section} .count") == "1 of 4"
    assert listed(page, "#timeline :is(.id, .name)") == ["m-new", "ipc"]
    assert listed(page, "#notices .what, #ran-on .id") == ["about m-new", "m-new"]

    press(page, "failing 1")
    assert listed(page, "#slowest .id") == ["new-ipc-red"]
    page.locator("nav").get_by_text("Slowest").click()
    chips = page.locator("#filters .chip")
    assert [is_in_sight(chip) for chip in chips.all()] == [True] * 3
    press(page, "Drop the filter cell m-new")
    assert listed(page, "#slowest .id") == ["old-ipc-red", "new-ipc-red"]


@pytest.mark.parametrize(("section", "size"), [("tests", 15), ("timeline", 40)])
def test_next_shows_the_next_rows_and_keeps_the_focus_in_sight(show, section, size):
    tests = [a_failure(f"t{n}", "ImportError: no") for n in range(50)]
    page = show(a_cell(*tests, workers=[a_worker(str(n), ended=1) for n in range(90)]))
    rows, status = page.locator(f"#{section} .rows > *"), page.locator(f"#{section} .pager span")
    rows.last.evaluate("row => row.scrollIntoView({ block: 'center' })")
    press(page, "Next", f"#{section}")
    for first in (size + 1, 2 * size + 1):
        expect(status).to_contain_text(re.compile(rf"^{first}\b"))
        assert is_in_sight(rows.first)
        assert is_in_sight(page.locator("button:focus"))
        page.keyboard.press("Enter")
    last = status.text_content()
    page.reload()
    expect(status).to_have_text(last)


def test_escape_keeps_the_row_that_is_being_read(page):
    page.fill("#search", f"{SECOND} test_known")
    row = page.locator(ROWS).first
    row.locator("summary").focus()
    row_id, top = row.get_attribute("id"), row.bounding_box()["y"]
    page.keyboard.press("Escape")
    expect(page.locator("#tests > .card > .pager span")).to_have_text("31\N{EN DASH}40 of 40")
    for _ in range(2):  # with nothing left to clear, it does nothing
        row = page.locator(f"#{row_id}[open]:focus-within")
        assert row.bounding_box()["y"] == pytest.approx(top, abs=1)
        page.keyboard.press("Escape")


def test_the_address_brings_back_the_view(page, visit, real_run):
    def view(page):
        opened = page.locator(f"{ROWS}[open] > summary")
        return listed(page), page.input_value("#search"), opened.all_text_contents()

    whole = view(page)
    press(page, SECOND, "#grid")
    of_cell = view(page)
    page.focus("#search")
    page.keyboard.type("test_math")
    row_of(page, "test_divides").locator("summary").click()
    chosen, height = view(page), page.evaluate("scrollY")
    assert (len(chosen[0]), len(chosen[2])) == (9, 1) and whole != of_cell != chosen

    copy = visit(real_run[1] / "report.html", "#" + page.url.partition("#")[2])
    assert view(copy) == chosen
    assert is_in_sight(copy.locator(f"{ROWS}[open] > summary"))
    page.reload()
    assert view(page) == chosen
    page.wait_for_function("height => Math.abs(scrollY - height) < 2", arg=height)

    page.locator("nav").get_by_text("Timeline").click()
    assert is_in_sight(page.locator("#timeline h2"))
    for steps, expected in ((1, chosen), (2, of_cell), (1, whole)):
        for _ in range(steps):
            page.go_back()
        assert view(page) == expected


def test_an_address_that_is_pasted_into_an_open_report_shows_its_row(page, visit, real_run):
    row_of(page, "test_divides").locator("summary").click()
    sent = page.url
    page = visit(real_run[1] / "report.html")
    for _ in range(2):
        page.goto(sent)
        assert is_in_sight(page.locator(f"{ROWS}[open] > summary:focus"))
        page.evaluate("scrollTo(0, 9999)")


def test_a_test_is_as_slow_as_all_its_attempts(show):
    attempts = [a_test("", "failed", seconds=0.0006), a_test("", seconds=3)]
    page = show(
        a_cell(a_test("steady"), a_test("late", "flaky", seconds=0.0006, attempts=attempts))
    )
    assert listed(page, "#slowest :is(.id, .time)") == ["late", "3 s", "steady", "1 s"]
    assert listed(page, f"{ROWS} .time") == ["3 s", "1 s"]


def test_the_causes_follow_a_filter_by_cell(page, show):
    press(page, SECOND, "#grid")
    assert listed(page, f"{CAUSES} > summary .where") == [
        f"2 tests in {SECOND}",
        *("", "", ""),
        "only with pool = heap",
    ]
    assert "arena" not in page.text_content("#causes")

    def cell(name):
        return a_cell(id=name, problems=[{"kind": "error", "message": "no", "details": name[1]}])

    page = show(cell("c1"), cell("c2"))
    press(page, "c2", "#grid")
    assert listed(page, "#causes :is(.where, pre, code)") == ["in c2", "2", "orchestrator run c2"]


@pytest.mark.parametrize("words", ["", SECOND], ids=["four rows", "one row, open at first"])
def test_clearing_a_filter_shows_the_first_page_and_keeps_the_focus(page, words):
    first = listed(page)
    page.fill("#search", words)
    press(page, "skipped 1" if words else "skipped 4")
    page.locator("nav").get_by_text("Tests").click()
    page.locator("#filters .chip").first.focus()
    page.keyboard.press("Enter")
    if words:
        expect(page.locator("#filters .chip")).to_be_focused()
        page.keyboard.press("Escape")
    assert listed(page) == first
    assert is_in_sight(page.locator("#tests h2"))
    page.keyboard.press("Tab")
    expect(page.locator("#search")).to_be_focused()


def test_back_from_a_log_finds_the_attempt_open(browser, real_run):
    with contextlib.closing(browser.new_page()) as page:
        page.goto((real_run[1] / "report.html").as_uri())
        page.locator("#flaky button.id").first.click()
        attempt = page.locator(".attempts details").last
        attempt.locator("summary").click()
        attempt.get_by_role("link").click()
        page.wait_for_url("**/*.log")
        page.go_back()
        expect(attempt.locator("summary")).to_be_focused()
        expect(attempt.get_by_role("link")).to_be_in_viewport()


def test_another_cell_or_group_drops_the_worker(page):
    for name, count in ((SECOND, 10), ("parallel", 9)):
        press(page, "peers", "#timeline")
        press(page, name, "#grid")
        assert len(listed(page)) == count
    assert FIRST not in page.text_content("#tests")


def test_an_address_that_names_nothing_shows_its_filter_and_no_result(visit, real_run):
    fragment = "#cell=gone&cause=x&outcome=odd&page-tests=-9e9&page-x=1&open=%&at=nowhere"
    page = visit(real_run[1] / "report.html", fragment)
    expect(page.locator("#filters")).to_contain_text("cell gone")
    assert listed(page) == []
    press(page, "Clear all (Esc)")
    assert len(listed(page)) == 15


def test_findings_and_the_timeline_lead_to_tests_and_logs(page, real_run):
    expect(page.locator("#flaky")).to_contain_text("the other side was late")
    expect(page.locator("#known")).to_contain_text("the unit comes later")
    expect(page.locator("#ran-on")).to_contain_text("Python 3.")
    expect(page.locator("#threads")).to_contain_text("threaded: 0 of 36 tests")
    expect(page.locator(".legend")).to_contain_text(re.compile("environment.*start-up.*tests"))
    logs = [link.get_attribute("href") for link in page.locator("#timeline a").all()]
    assert len(logs) >= 12 and all((real_run[1] / log).is_file() for log in logs)

    page.locator("#never-ran button.id").click()
    assert listed(page) == ["test_two_devices"] * 4
    page.keyboard.press("Escape")
    press(page, "peers", "#timeline")
    assert listed(page) == ["test_handshake"]
    assert page.locator(".attempts .badge").all_text_contents() == ["failed", "passed"]


def test_the_keyboard_is_enough(page):
    def tab_to(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reached {selector}")

    tab_to(".tile.warn")
    page.keyboard.press("Enter")
    assert listed(page) == ["test_handshake"]
    page.keyboard.press("Escape")
    page.keyboard.type("/tests/test_math.py::test_b")
    assert len(listed(page)) == 4
    tab_to("details:not([open]) > summary")
    page.keyboard.press("Space")
    expect(page.locator(ROWS).first.locator(".body")).to_be_visible()
    assert "open=tests-" in page.url


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_theme_follows_the_system_and_a_switch_survives_a_reload(visit, real_run, scheme):
    page = visit(real_run[1] / "report.html", color_scheme=scheme)

    def is_dark():
        style = page.evaluate("({...getComputedStyle(document.body)})")
        paper, ink = (int(style[key][4:].split(",")[0]) for key in ("backgroundColor", "color"))
        assert abs(paper - ink) > 150
        return paper < ink

    assert is_dark() == (scheme == "dark")
    page.click("#theme")
    assert is_dark() != (scheme == "dark")
    page.reload()
    assert is_dark() != (scheme == "dark")


def test_100_000_results_keep_the_page_small_and_searchable(show, tmp_path):
    def cell(name):
        tests = [
            a_test(f"tests/test_{n // 100}.py::test_{name}_{n}", at=n, worker=str(n // 50))
            for n in range(25_000)
        ]
        for test in tests[::25]:
            test.update(outcome="failed", message="wrong", output=f"needle-{name}-{test['at']}-")
        return a_cell(*tests, id=name, workers=[a_worker(str(n), started=n) for n in range(500)])

    page = show(*map(cell, "abcd"))
    status = page.locator("#tests > .card > .pager [role=status]")
    expect(status).to_contain_text("of 100,000")
    assert page.locator("*").count() < 2000
    assert (tmp_path / "report.html").stat().st_size < 10_000_000

    page.locator("#tests").get_by_role("button", name="Last").click()
    assert listed(page)[-1] == "test_d_24999"
    page.fill("#search", "test_c_24998")
    assert listed(page) == ["test_c_24998"]
    page.fill("#search", "needle-d-24975-")
    assert listed(page) == ["test_d_24975"]
    page.fill("#search", "wrong")
    expect(status).to_contain_text("of 4,000")
    assert page.locator("*").count() < 2000
