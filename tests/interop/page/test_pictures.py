"""Pictures are pasted, dropped or chosen."""

import base64

from playwright.sync_api import expect

from tests.support.vision import data_url, file_of, picture

FILES = [file_of(picture(60, 40, seed)) for seed in range(3)]
TRANSFER = """([kind, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "a.png", { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  const event = kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options);
  document.getElementById("message").dispatchEvent(event);
}"""


def choose(tab, content, name="a.png", kind="image/png"):
    with tab.page.expect_file_chooser() as choosing:
        tab.button("Add a picture").click()
    choosing.value.set_files({"name": name, "mimeType": kind, "buffer": content})


def test_pictures_go_with_the_next_message_and_outlast_a_reload(visit, server, seeing):
    server.admin("deploy", seeing("mistral3"), "--served-model-name", "seer", "--max-model-len", 128, "--threads", 1)
    try:
        tab = visit(server.url)
        tab.picker.select_option("seer")
        choose(tab, FILES[0])
        for count, kind in enumerate(["paste", "drop"], start=1):
            expect(tab.page.locator("#attached img")).to_have_count(count)
            tab.page.evaluate(TRANSFER, [kind, base64.b64encode(FILES[count]).decode()])
        expect(tab.page.locator("#attached img")).to_have_count(3)
        tab.button("Remove picture 1").click()
        tab.say("What are these?")
        expect(tab.turns.last.locator(".rate")).to_contain_text("tokens")
        [parts] = tab.questions_sent
        assert [part["image_url"]["url"] for part in parts[:-1]] == list(map(data_url, FILES[1:]))
        tab.page.reload()
        expect(tab.turns.last.locator("img").first).to_have_js_property("naturalWidth", 60)
    finally:
        server.admin("undeploy", "seer")


def test_another_kind_of_file_and_a_model_that_cannot_see_are_explained(tab):
    choose(tab, b"text", "a.txt", "text/plain")
    expect(tab.page.get_by_text("a.txt is no PNG")).to_be_visible()
    choose(tab, FILES[0])
    expect(tab.page.locator("#attached img")).to_have_count(1)
    tab.say("What is it?")
    expect(tab.page.get_by_text("this model takes no images")).to_be_visible()
