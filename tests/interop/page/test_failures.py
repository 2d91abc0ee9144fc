"""No message is lost when a request fails, and there is always a way on."""

import re
import signal

import psutil
from playwright.sync_api import expect

from tests.interop.page.driving import frozen

FILLER = "zq " * 30  # The context of `short` holds a few messages of this length.


def test_a_question_that_got_no_reply_stays_beside_a_new_draft(tab, server):
    with frozen(server.process.pid):
        tab.say("First")
        expect(tab.turns).to_contain_text("Waiting for the model")
        tab.box.fill("Second")
        tab.button("Stop").click()
    expect(tab.page.locator(".user")).to_have_text("First")
    expect(tab.box).to_have_value("Second")
    tab.button("Edit").click()
    expect(tab.box).to_have_value("First\n\nSecond")
    expect(tab.turns).to_have_count(0)


def test_a_failed_question_can_be_retried_after_later_ones_and_a_reload(tab):
    tab.page.context.set_offline(True)
    tab.say("First")
    expect(tab.turns).to_contain_text("No reply came. The server cannot be reached.")
    tab.page.context.set_offline(False)
    tab.ask("Second")
    assert tab.questions_sent == ["Second"]
    tab.page.reload()
    tab.box.fill("A draft")
    tab.button("Retry").click()
    expect(tab.page.locator(".user")).to_have_text(["Second", "First"])
    tab.wait_for_answer(tab.turns.last)
    assert tab.questions_sent == ["Second", "First"]
    expect(tab.box).to_have_value("A draft")


def test_a_model_that_was_undeployed_leaves_the_picker(tab, server, folder):
    server.admin("deploy", folder, "--served-model-name", "gone", "--threads", 1)
    tab.page.reload()
    tab.picker.select_option("gone")
    server.admin("undeploy", "gone")
    tab.say("Hello")
    expect(tab.turns).to_contain_text("No reply came. The model 'gone' does not exist")
    expect(tab.picker).to_have_value("m")
    tab.button("Retry").click()
    tab.wait_for_answer(tab.turns)


def fill_the_context(tab):
    tab.picker.select_option("short")
    for number in range(20):
        tab.say(f"{number} {FILLER}")
        expect(tab.turns.nth(number).locator(".actions button").first).to_be_visible()
        if "no longer fits" in tab.turns.last.inner_text():
            return number
    raise AssertionError("the context never filled")


def test_a_full_context_has_a_way_on_that_keeps_the_log(tab):
    last = fill_the_context(tab)
    tab.button("Leave out the oldest messages").click()
    tab.wait_for_answer(tab.turns.last)
    first = int(tab.questions_sent[0].split()[0])
    assert 0 < first < last
    assert tab.questions_sent == [f"{number} {FILLER}" for number in range(first, last + 1)]
    expect(tab.turns).to_have_count(last + 1)
    expect(tab.turns.nth(first - 1)).to_contain_text("The model no longer reads the messages above.")

    tab.page.reload()
    tab.picker.select_option("m")
    tab.ask("Still short")
    assert tab.questions_sent[0].startswith(f"{first} ")
    tab.button("Include them again").click()
    tab.ask("Everything")
    assert len(tab.questions_sent) == last + 3


def test_a_message_that_can_never_fit_costs_no_earlier_one(tab):
    tab.picker.select_option("short")
    tab.ask("One")
    tab.ask("Two")
    tab.say(FILLER * 20)
    tab.button("Leave out the oldest messages").click()
    expect(tab.turns.last).to_contain_text("This message is too long for the model, even without the rest of the chat.")
    tab.button("Edit").click()
    expect(tab.box).to_have_value(FILLER * 20)
    tab.ask("Three")
    assert tab.questions_sent == ["One", "Two", "Three"]


def test_a_reply_that_fills_the_context_is_marked(tab):
    tab.picker.select_option("short")
    tab.say("Go on")
    expect(tab.turns).to_contain_text("This reply was cut off at the length limit.")


def test_a_hung_server_is_noticed_and_its_reply_goes_on(tab, server):
    tab.page.clock.install()
    tab.go_on()
    note = tab.turns.locator(".note")
    with frozen(server.process.pid):
        while not note.is_visible():  # Chunks that were already on their way start the wait again.
            tab.page.clock.fast_forward(31_000)
        expect(note).to_have_text(re.compile(r"Nothing has come from the server since .*\d:\d\d"))
    expect(note).to_be_hidden()
    expect(tab.button("Stop")).to_be_visible()


def test_an_error_inside_the_stream_marks_the_reply_as_cut(visit, serve):
    with serve() as server:
        tab = visit(server.url)
        tab.go_on()
        server.process.send_signal(signal.SIGINT)
        expect(tab.turns.locator(".note")).to_have_text(re.compile("This reply was cut off. .*stop"))


def test_a_lost_server_marks_the_reply_as_cut_and_a_failed_retry_keeps_it(visit, serve):
    with serve() as server:
        tab = visit(server.url)
        tab.go_on()
        descendants = server.descendants()
        server.process.kill()
        note = tab.turns.locator(".note")
        expect(note).to_have_text("This reply was cut off. The connection to the server was lost.")
        tab.button("Retry").click()
        expect(note).to_have_text("This reply was cut off. The server cannot be reached.")
        expect(tab.page.locator(".answer")).to_contain_text("again again")
        psutil.wait_procs(descendants, timeout=90)
