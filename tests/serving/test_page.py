"""Tests the status page in a real Chromium."""

import re

import pytest
from clients import Client
from models import Linear
from playwright.sync_api import expect, sync_playwright
from processes import ROOT, TIMEOUT, fetch, free_ports, program

expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    # Chromium looks up hosts of its own accord, and needs none.
    arguments = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=arguments, timeout=TIMEOUT * 1000)


@pytest.fixture
def page(browser):
    """Fails its test on an error in a script, or a breach of the page's content policy."""
    page = browser.new_page()
    errors = []
    page.set_default_timeout(TIMEOUT * 1000)
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda note: "Content Security Policy" in note.text and errors.append(note.text))
    yield page
    page.context.close()
    assert errors == []


def cell(page, table, name, heading):
    column = [text.strip() for text in page.locator(f"#{table} th").all_text_contents()].index(heading)
    row = page.locator(f"#{table} tbody tr").filter(has=page.locator("b").get_by_text(name, exact=True))
    return row.locator("td").nth(column)


def test_the_page_follows_the_server_and_asks_nobody_else(page, launcher, tmp_path):
    busy = Linear("busy").write(tmp_path)
    Linear("idle").write(tmp_path)
    (tmp_path / "broken.onnx").write_text("<html>")
    server = launcher.serve(tmp_path, "--memory-budget=64MiB")
    urls = set()
    page.on("request", lambda request: urls.add(request.url))
    page.goto(f"http://{server.http}/")

    expect(page.locator("#state")).to_have_text("ready")
    expect(cell(page, "devices", "cpu", "Budget")).to_have_text("64 MiB")
    expect(cell(page, "models", "broken", "State")).to_have_text("failed")
    expect(cell(page, "models", "broken", "Model")).to_contain_text("HTML")

    with Client("http", server) as client:
        for _ in range(7):
            client.assert_answers(busy)
    expect(cell(page, "models", "busy", "Answers")).to_have_text("7")
    assert fetch(server.http, "/v2/repository/models/idle/unload", "").status == 200
    expect(page.locator("#models b")).to_have_text(["broken", "busy"])
    page.get_by_label("Filter").fill("BUS")
    expect(page.locator("#models b")).to_have_text(["busy"])
    assert urls == {f"http://{server.http}/", f"http://{server.http}/status"}


def test_a_model_with_several_versions_has_a_line_for_each(page, launcher, tmp_path):
    wine = (ROOT / "src/cli/demo/models/wine.onnx").read_bytes()
    for version, contents in enumerate([wine, wine, b"<html>"], start=1):
        folder = tmp_path / "wine" / str(version)
        folder.mkdir(parents=True)
        (folder / "model.onnx").write_bytes(contents)
    (tmp_path / "wine" / "config.pbtxt").write_text("version_policy { all {} }")
    page.goto(f"http://{launcher.serve(tmp_path).http}/")
    for line in ["version 1: ready, 0 answers", "version 2 (default): ready", "version 3: failed"]:
        expect(cell(page, "models", "wine", "Model")).to_contain_text(line)


def test_names_stay_text(page, launcher, tmp_path):
    names = ["<img src=x onerror=alert(1)>", "__proto__", "a&amp;b'\"", "模型"]
    for name in names:
        Linear(name).write(tmp_path)
    page.goto(f"http://{launcher.serve(tmp_path).http}/")
    expect(page.locator("#models b")).to_have_text(names)
    expect(page.locator("img")).to_have_count(0)


def test_the_page_says_when_the_server_is_gone_and_recovers(page, launcher, tmp_path):
    Linear("linear").write(tmp_path)
    server = launcher.serve(tmp_path, http=f"127.0.0.1:{free_ports(1)[0]}")
    page.goto(f"http://{server.http}/")
    expect(page.locator("#state")).to_have_text("ready")
    server.kill()
    expect(page.locator("#state")).to_have_text("unreachable")
    launcher.serve(tmp_path, http=server.http)
    expect(page.locator("#state")).to_have_text("ready")


def test_the_token_is_the_pages_password(page, launcher, tmp_path):
    Linear("linear").write(tmp_path)
    page.goto(f"http://anyone:sesame@{launcher.serve(tmp_path, VKSERVE_TOKEN='sesame').http}/")
    expect(page.locator("#models b")).to_have_text(["linear"])


def test_rates_and_percentiles_are_those_of_the_last_ten_seconds(page, launcher, tmp_path):
    """The page is fed the server's own status, with the counters and the clock changed."""
    Linear("linear").write(tmp_path)
    server = launcher.serve(tmp_path)
    status = server.status() | {"latency_bounds": [0.01, 0.02, 1]}
    [model] = status["models"]
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.goto(f"http://{server.http}/")

    def rates_at(seconds, buckets, failed):
        status["uptime_seconds"] = seconds
        model["latency"]["counts"] = buckets
        model["requests"] |= {"succeeded": sum(buckets), "failed": failed}
        expect(page.locator("#about")).to_have_text(re.compile(f"up {seconds} s"))
        return page.locator("dd").all_text_contents()[:4]

    rates_at(30, [0, 0, 500, 0], 0)
    rates_at(40, [0, 0, 1000, 0], 0)
    assert rates_at(50, [40, 60, 1000, 0], 5) == ["10", "0.5", "12 ms", "20 ms"]
    assert rates_at(60, [40, 60, 1000, 0], 5) == ["0", "0", "–", "–"]
    # The model was loaded again, and then the server restarted.
    assert rates_at(70, [20, 0, 0, 0], 0) == ["2", "0", "5 ms", "9.9 ms"]
    assert rates_at(1, [1, 0, 0, 0], 0) == ["–", "–", "–", "–"]


def test_a_long_list_is_cut_but_shows_what_has_failed(page, launcher, tmp_path):
    Linear("linear").write(tmp_path)
    server = launcher.serve(tmp_path)
    status = server.status()
    status["models"] = [status["models"][0] | {"name": f"model-{i}"} for i in range(999)]
    status["models"].append({"name": "last", "state": "failed", "reason": "broken"})
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.goto(f"http://{server.http}/")
    expect(page.locator("#count")).to_have_text("100 of 1000 shown")
    expect(page.locator("#models b").first).to_have_text("last")
