"""Uses the page as a person does."""

import contextlib

import psutil
from playwright.sync_api import expect

KEY = "key"
DESKTOP = {"viewport": {"width": 1100, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
CODE = 'if a < b:\n    print("&amp;")'
AS_WRITTEN = r"2*3*4 in __init__.py is \(x^2\) <img src=x onerror=alert(1)>"
ANSWER = [
    "It is **sunny**.",
    f"\n{AS_WRITTEN} ![a](http://localhost:9/a)",
    "\n\n| Name | Count |\n|:-:|--:|\n| a | 12 |",
    f"\n\n```python\n{CODE}\n```",
    "\nEnjoy!",
]


class Tab:
    def __init__(self, page, url, key):
        self.page = page
        self.url = url
        self.requests = []
        self.faults = []
        self.box = page.get_by_label("Message")
        self.picker = page.get_by_label("Model")
        self.turns = page.locator(".turn")
        self.alert = page.get_by_role("alert")
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("dialog", self._dismiss)
        page.on("console", self._check_policy)
        page.goto(url)
        if key:
            self.enter_key(key)
            expect(self.picker).to_have_value("m")
            page.get_by_text("Settings").click()

    def _dismiss(self, dialog):
        self.faults.append(dialog.message)
        dialog.dismiss()

    def _check_policy(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def enter_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.get_by_label("API key").press("Enter")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def say(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def ask(self, text):
        """Says something, and waits for the whole answer."""
        count = self.turns.count()
        self.say(text)
        self.wait_for_answer(self.turns.nth(count))

    def wait_for_answer(self, turn):
        expect(turn.locator(".answer")).to_contain_text("Enjoy!")
        expect(self.button("Stop")).to_be_hidden()

    def go_on(self):
        """Starts a reply that never ends."""
        self.say("Go on")
        expect(self.turns.last.locator(".answer")).to_contain_text("again again")

    def show_mesh(self):
        self.page.get_by_role("link", name="Mesh").click()

    def section(self, name):
        return self.page.locator("section").filter(has=self.page.get_by_role("heading", name=name, exact=True))

    def figure(self, model, name):
        return self.section(model).locator("dl > div").filter(has_text=name).locator("dd")

    @property
    def chat_requests(self):
        return [request.post_data_json for request in self.requests if request.url.endswith("/chat/completions")]

    @property
    def questions_sent(self):
        """The user's messages in the last request."""
        return [message["content"] for message in self.chat_requests[-1]["messages"] if message["role"] == "user"]

    @property
    def selection(self):
        return self.page.evaluate("getSelection().toString()")

    @property
    def fits(self):
        return self.page.evaluate("document.documentElement.scrollWidth") <= self.page.viewport_size["width"]


@contextlib.contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
