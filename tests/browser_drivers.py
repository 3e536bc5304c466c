"""A common interface to Chromium and Firefox, for the tests of printing and history navigation."""

import base64
import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

from prerequisites import skip_for_missing_prerequisite
from websockets.sync.client import connect

FIREFOX_SETTINGS = {
    # Disable the back-forward cache, so that navigating back reloads the page.
    "browser.sessionhistory.max_total_viewers": 0,
    "fission.bfcacheInParent": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
}


class Tab:
    def wait_for(self, condition):
        for _ in range(200):
            if self.run(condition):
                return
            time.sleep(0.05)
        raise AssertionError(f"Timed out waiting for: {condition}")


class ChromiumTab(Tab):
    def __init__(self, browser):
        self.page = browser.new_page()

    def open(self, path):
        self.page.goto(path.as_uri())

    def run(self, script):
        return self.page.evaluate(script)

    def go_back(self):
        self.page.go_back()

    def print_pdf(self):
        return self.page.pdf(format="A4", margin=dict.fromkeys(["top", "right", "bottom", "left"], "1cm"))


class FirefoxTab(Tab):
    """Uses WebDriver BiDi, because Playwright requires its own build of Firefox."""

    def __init__(self, socket):
        self.socket = socket
        self.send_command("session.new", capabilities={})
        self.context = self.send_command("browsingContext.create", type="tab")["context"]

    def send_command(self, method, **parameters):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        reply = json.loads(self.socket.recv(timeout=120))
        assert reply["type"] == "success", reply
        return reply["result"]

    def open(self, path):
        self.send_command(
            "browsingContext.navigate", context=self.context, url=path.as_uri(), wait="complete"
        )

    def run(self, script):
        expression = f"JSON.stringify(({script}) ?? null)"
        target = {"context": self.context}
        reply = self.send_command("script.evaluate", expression=expression, target=target, awaitPromise=False)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def go_back(self):
        previous_url = self.run("location.href")
        self.send_command("browsingContext.traverseHistory", context=self.context, delta=-1)
        self.wait_for(f"location.href !== {json.dumps(previous_url)} && document.readyState === 'complete'")

    def print_pdf(self):
        a4 = {"width": 21, "height": 29.7}
        result = self.send_command("browsingContext.print", context=self.context, page=a4, shrinkToFit=False)
        return base64.b64decode(result["data"])


@contextmanager
def open_firefox_tab(profile):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if not program:
        skip_for_missing_prerequisite("needs Firefox on the PATH")
    lines = [
        f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in FIREFOX_SETTINGS.items()
    ]
    (profile / "user.js").write_text("\n".join(lines))
    log = profile / "log.txt"
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 120
            while not (address := re.search(r"(ws://\S+)\n", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            with connect(f"{address[1]}/session", max_size=None, proxy=None, open_timeout=60) as socket:
                yield FirefoxTab(socket)
        finally:
            process.terminate()
