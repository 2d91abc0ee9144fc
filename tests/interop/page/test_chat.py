"""Chatting, with a mouse, a keyboard and a touch screen."""

import re

import pytest
from playwright.sync_api import expect

from tests.interop.page.driving import ANSWER, AS_WRITTEN, CODE, KEY, PHONE
from tests.support.server import wait_until


def test_a_chat_with_a_system_prompt_and_a_stopped_reply(tab, server):
    tab.page.get_by_text("Settings").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.ask("<b>Hello</b>")
    expect(tab.page.locator(".user")).to_have_text("<b>Hello</b>")
    expect(tab.page.get_by_text("Rain or shine?")).to_be_hidden()
    tab.page.get_by_text("Reasoning").click()
    expect(tab.page.get_by_text("Rain or shine?")).to_be_visible()

    left = server.output.count("route=/v1/chat/completions status=499")
    tab.go_on()
    expect(tab.turns.last.locator(".rate")).to_have_text(re.compile(r"m · \d+ tokens · [\d.]+ tokens/s"))
    tab.button("Stop").click()
    expect(tab.turns.last).to_contain_text("You stopped this reply.")
    messages = tab.chat_requests[-1]["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert messages[2]["content"] == "".join(ANSWER)
    wait_until(lambda: server.output.count("route=/v1/chat/completions status=499") > left)


def test_nothing_that_the_model_wrote_is_lost(tab):
    tab.ask("Hello")
    answer = tab.page.locator(".answer")
    assert answer.inner_text().startswith(f"It is sunny.\n{AS_WRITTEN}")
    expect(answer.locator("strong")).to_have_text("sunny")
    expect(answer.locator("img")).to_have_count(0)
    expect(answer.get_by_role("cell", name="a", exact=True)).to_have_css("text-align", "center")
    expect(answer.get_by_role("cell", name="12")).to_have_css("text-align", "right")


@pytest.mark.parametrize(("host", "is_secure"), [("127.0.0.1", True), ("lan.test", False)])
def test_code_and_whole_replies_can_be_copied(visit, server, host, is_secure):
    tab = visit(server.url.replace("127.0.0.1", host))
    assert tab.page.evaluate("isSecureContext") == is_secure
    tab.ask("Hello")
    for button, text in (("Copy", CODE), ("Copy reply", "".join(ANSWER))):
        tab.button(button).click()
        expect(tab.button(f"{button} (copied)")).to_be_visible()
        tab.box.fill("")
        tab.box.press("Control+V")
        expect(tab.box).to_have_value(text)


def test_a_selection_stays_while_the_reply_grows(tab):
    tab.go_on()
    answer = tab.page.locator(".answer p")
    answer.evaluate("(p) => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 11)")
    written = answer.inner_text()
    expect(answer).not_to_have_text(written)
    assert tab.selection == "again again"


def test_the_picker_offers_only_models_that_can_chat(tab):
    expect(tab.picker.locator("option")).to_have_text(["m", "short"])


def test_a_reload_brings_back_the_chat_the_draft_the_model_and_the_system_prompt(tab):
    tab.picker.select_option("short")
    tab.page.get_by_text("Settings").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_text("Settings").click()
    expect(tab.page.locator("#settings summary")).to_have_text("Settings · System prompt: Be brief.")
    tab.ask("Hello")
    tab.box.fill("Half a\nthought")

    tab.page.reload()
    expect(tab.page.locator(".user")).to_have_text("Hello")
    expect(tab.page.locator(".answer strong")).to_have_text("sunny")
    expect(tab.box).to_have_value("Half a\nthought")
    expect(tab.picker).to_have_value("short")
    expect(tab.page.get_by_label("System prompt")).to_be_visible()
    expect(tab.page.get_by_label("System prompt")).to_have_value("Be brief.")
    tab.ask("And now?")
    assert tab.questions_sent == ["Hello", "And now?"]


def test_a_reload_in_mid_reply_keeps_what_came_and_marks_it(tab):
    tab.go_on()
    tab.page.reload()
    expect(tab.page.locator(".answer")).to_contain_text("again again")
    expect(tab.turns).to_contain_text("This reply was cut off.")
    expect(tab.button("Retry")).to_be_visible()


def test_two_tabs_keep_their_own_chats(tab, server):
    tab.ask("First tab")
    other = type(tab)(tab.page.context.new_page(), server.url, KEY)
    other.ask("Second tab")
    tab.page.reload()
    expect(tab.page.locator(".user")).to_have_text(["First tab"])


def test_a_new_chat_can_be_undone(tab):
    tab.ask("Hello")
    tab.button("New chat").dblclick()
    expect(tab.turns).to_have_count(0)
    tab.button("Bring back the last chat").click()
    expect(tab.page.locator(".answer strong")).to_have_text("sunny")
    tab.button("New chat").click()
    tab.ask("Afresh")
    assert tab.questions_sent == ["Afresh"]


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_a_double_click_on_send_sends_once_and_stops_nothing(visit, server, device):
    tab = visit(server.url, device)
    tab.box.fill("Go on,\nand on,\nand on")
    tab.button("Send").dblclick(delay=100)
    expect(tab.page.locator(".answer")).to_contain_text("again again")
    expect(tab.button("Stop")).to_be_visible()
    tab.box.fill("A draft")
    tab.button("Stop").dblclick(delay=100)
    expect(tab.turns).to_contain_text("You stopped this reply.")
    expect(tab.box).to_have_value("A draft")
    assert len(tab.chat_requests) == 1


def test_the_focus_returns_to_the_message_box(tab):
    tab.box.fill("Hello")
    tab.button("Send").press("Enter")
    tab.wait_for_answer(tab.turns)
    expect(tab.box).to_be_focused()
    tab.go_on()
    tab.button("Stop").press("Enter")
    expect(tab.box).to_be_focused()
    tab.button("Retry").press("Enter")
    expect(tab.box).to_be_focused()


def test_enter_sends_from_a_keyboard(tab):
    tab.box.press_sequentially("a")
    tab.box.press("Shift+Enter")
    tab.box.press_sequentially("b")
    tab.box.press("Enter")
    tab.wait_for_answer(tab.turns)
    assert tab.questions_sent == ["a\nb"]


def test_enter_makes_a_new_line_on_a_phone(visit, server):
    tab = visit(server.url, PHONE)
    tab.box.press_sequentially("a\nb")
    expect(tab.box).to_have_value("a\nb")
    tab.button("Send").tap()
    tab.wait_for_answer(tab.turns)
    assert tab.questions_sent == ["a\nb"]
    assert tab.fits


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("", "This server needs an API key."),
        ("wrong", "This API key is wrong."),
        *(
            (key, f"This API key has the character “{stray}”. A key has only ASCII letters, digits and punctuation.")
            for key, stray in (("ключ", "к"), ("clé", "é"), ("k🔑", "🔑"))
        ),
    ],
)
def test_a_bad_key_gets_a_plain_message_everywhere(visit, server, key, message):
    tab = visit(server.url, key=None)
    tab.enter_key(key)
    expect(tab.alert).to_have_text(message)
    tab.say("Hello")
    expect(tab.turns).to_contain_text(f"No reply came. {message}")
    tab.show_mesh()
    expect(tab.alert).to_have_text(message)
    tab.enter_key(KEY)
    expect(tab.alert).to_have_count(0)
    tab.page.get_by_role("link", name="Chat").click()
    tab.button("Retry").click()
    tab.wait_for_answer(tab.turns)
