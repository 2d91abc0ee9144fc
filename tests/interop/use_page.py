"""Uses the page in a real browser. Its arguments are the server's URL and the path of Chromium."""

import sys

from playwright.sync_api import expect, sync_playwright

url, chromium = sys.argv[1:]
expect.set_options(timeout=30_000)

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 640})
    requests, faults = [], []
    page.on("request", lambda request: requests.append(request))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))

    def say(text):
        page.get_by_label("Message").fill(text)
        page.get_by_label("Message").press("Enter")

    def fits():
        return page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.goto(url)
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    page.get_by_label("API key").fill("key")
    page.get_by_label("System prompt").fill("Be brief.")
    expect(page.get_by_label("Model")).to_have_value("m")

    say("<b>Hello</b>")
    expect(page.locator(".user")).to_have_text("<b>Hello</b>")
    expect(page.locator(".answer")).to_contain_text("Enjoy!")
    expect(page.locator(".answer strong")).to_have_text("sunny")
    expect(page.locator(".answer")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("#log img")).to_have_count(0)
    expect(page.locator(".rate")).to_contain_text("tokens")
    expect(page.get_by_text("Rain or shine?")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Rain or shine?")).to_be_visible()

    say("Go on")
    expect(page.locator(".answer").last).to_contain_text("again again")
    expect(page.locator(".rate").last).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    sent = [request for request in requests if request.url.endswith("/chat/completions")][-1].post_data_json
    assert [message["role"] for message in sent["messages"]] == ["system", "user", "assistant", "user"]
    assert fits()

    page.get_by_role("link", name="Mesh").click()
    for shown in ("1 of 1", "F32", "Output tokens/s", "Shard store"):
        expect(page.locator("#mesh-view")).to_contain_text(shown)
    expect(page.locator("#mesh-view table").first.locator("td").nth(1)).to_have_text("0")  # the stopped reply has ended
    assert fits()
    assert not faults, faults
    assert all(request.url.startswith(url) for request in requests)
