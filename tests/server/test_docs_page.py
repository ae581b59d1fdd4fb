"""/docs in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
_NO_OTHER_HOST = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def test_the_page_sends_an_example_and_asks_no_other_origin_for_anything(server):
    requested, complaints = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[_NO_OTHER_HOST]).new_page()
        page.set_default_timeout(120_000)
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", complaints.append)  # the policy's refusals are among the errors
        page.goto(f"{server.url}/docs")
        operation = page.locator(".opblock", has=page.locator('[data-path="/v1/models/{name}:predict"]'))
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        with page.expect_request("**/v1/models/ctr:predict") as sent:
            operation.get_by_role("button", name="Execute").click()
        shown = operation.locator(".live-responses-table .highlight-code code").inner_text()
        assert json.loads(shown) == server.http.post("/v1/models/ctr:predict", content=sent.value.post_data).json()
        assert operation.evaluate("block => getComputedStyle(block).borderTopStyle") == "solid"  # it has its styles
    assert "predictions" in shown and not complaints
    assert len(requested) >= 6 and all(url.startswith(f"{server.url}/") for url in requested), requested
