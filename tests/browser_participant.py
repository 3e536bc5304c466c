"""A participant at a real browser."""

from contextlib import contextmanager
from urllib.parse import urljoin

from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect
from server_helpers import Visitor

LAPTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {
    "viewport": {"width": 360, "height": 640},
    "has_touch": True,
    "is_mobile": True,
    "device_scale_factor": 2,
}

SHORTEN_TIMERS = """{
    const wait = setTimeout;
    window.setTimeout = (callback, ms, ...rest) => wait(callback, ms <= 600 ? ms / 10 : ms, ...rest);
}"""
"""Shortens the page's double-tap timeouts, which would otherwise take most of a test's time."""

LIST_VIOLATIONS = """async () => (await axe.run({resultTypes: ["violations"]})).violations
    .filter(({impact}) => ["serious", "critical"].includes(impact))
    .map(({id, nodes}) => [id, nodes[0].html])"""

expect.set_options(timeout=30_000)


def assert_accessible(page):
    """Assert that axe finds no serious violation, and that the page fits the viewport's width."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    assert page.evaluate(LIST_VIOLATIONS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


class BrowserParticipant:
    """A participant with one input `device`. With `audit`, axe checks each screen before a button press."""

    def __init__(self, page, device, audit):
        self.page, self.device, self.audit, self.audited = page, device, audit, set()

    def visit(self, url):
        self.page.goto(url)
        return self.wait_until_idle()

    def wait_until_idle(self):
        self.page.locator("main[aria-busy=false]").wait_for()
        return self

    def assert_accessible(self):
        assert_accessible(self.page)

    def focus(self, target, key="Tab"):
        for _ in range(30):
            if target.evaluate("element => element === document.activeElement"):
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"the keyboard cannot reach {target}")

    def press(self, *names):
        for name in names:
            if self.audit and name not in self.audited:
                self.audited.add(name)
                self.assert_accessible()
            target = self.page.get_by_role("button", name=name, exact=True)
            if self.device == "keyboard":
                self.focus(target)
                self.page.keyboard.press("Enter")
            else:
                target.tap() if self.device == "touch" else target.click()
            self.wait_until_idle()
        return self

    def begin(self, url):
        return self.visit(url).press("I agree to take part", "Start")

    def locate_pixel(self, x, y):
        """Return the page coordinates of a point of the 64 × 48 image."""
        box = self.page.locator(".board").bounding_box()
        return box["x"] + box["width"] * x / 64, box["y"] + box["height"] * y / 48

    def pick(self, *segments):
        for segment in segments:
            if self.device == "keyboard":
                self.focus(self.page.locator(".piece[tabindex='0']"))
                self.focus(self.page.locator(".piece").nth(segment), "ArrowRight")
                self.page.keyboard.press("Space")
            else:
                click = self.page.touchscreen.tap if self.device == "touch" else self.page.mouse.click
                click(*self.locate_pixel(segment % 4 * 16 + 8, segment // 4 * 16 + 8))
        return self

    def submit_guess(self, text):
        field = self.page.get_by_label("Your guess")
        self.focus(field) if self.device == "keyboard" else field.click()
        self.page.keyboard.type(text)
        return self.press("Guess")

    @contextmanager
    def delay_replies(self):
        """The server gets the page's next action at once, and its reply is released when the block exits."""
        replies = []
        self.page.route("**/api/act", lambda route: replies.append((route, route.fetch())), times=1)
        yield
        while not replies:
            self.page.wait_for_timeout(10)
        route, response = replies[0]
        route.fulfill(response=response)

    def confirm_withdrawal(self):
        self.page.locator("dialog").get_by_role("button", name="Withdraw").click()
        return self

    def assert_visible(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()
        return self

    def read_trial(self, study):
        return Visitor(urljoin(self.page.url, "."), self.page.url.partition("#")[2]).read_trial(study)
