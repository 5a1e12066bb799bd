"""Headless Chromium, driven through a pipe. It opens files, and can reach no network."""

import base64
import fcntl
import json
import os
import select
import signal
import subprocess
from contextlib import suppress

from harness import PATIENCE

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # which it cannot set up as root, or in most containers
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-sync",
    "--disable-crash-reporter",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--hide-scrollbars",
]


class Browser:
    def __init__(self, directory):
        commands, self.commands = os.pipe()
        self.replies, replies = os.pipe()

        def move_pipes():
            for number, fd in enumerate((commands, replies)):
                moved[number] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10)
            os.dup2(moved[0], 3)
            os.dup2(moved[1], 4)

        moved = [0, 0]
        self.log = directory / "chromium.log"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                ["chromium", *FLAGS, f"--user-data-dir={directory}/profile"],
                env={"PATH": os.environ["PATH"], "HOME": str(directory)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=False,
                preexec_fn=move_pipes,
                start_new_session=True,
            )
        os.close(commands)
        os.close(replies)
        self.unread, self.events, self.count, self.session = b"", [], 0, {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.enable")
        self.call("Network.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.replies], [], [], PATIENCE)[0], "timed out"
            data = os.read(self.replies, 1 << 20)
            assert data, self.log.read_text()
            self.unread += data
        text, _, self.unread = self.unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **params):
        self.count += 1
        command = {"id": self.count, "method": method, "params": params, **self.session}
        os.write(self.commands, json.dumps(command).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.count:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def events_named(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, width=1200, scheme="light"):
        """The page's own policy is ignored, so that it cannot hide a fault in the escaping."""
        self.call("Page.setBypassCSP", enabled=True)
        self.call("Page.setLifecycleEventsEnabled", enabled=True)
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=800,
            deviceScaleFactor=1,
            mobile=False,
        )
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[feature])
        self.events.clear()
        loader = self.call("Page.navigate", url=path.as_uri())["loaderId"]
        while (loader, "load") not in [
            (event["loaderId"], event["name"]) for event in self.events_named("Page.lifecycleEvent")
        ]:
            self.receive()
        return self

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map(it => {expression})")

    def texts(self, selector):
        return self.each(selector, "it.textContent")

    def boxes(self, selector):
        return self.each(selector, "it.getBoundingClientRect().toJSON()")

    def click(self, selector):
        """With the mouse, so that it fails if something else is in the way."""
        self.each(selector, "it.scrollIntoView({block: 'center', inline: 'center'})")
        (box,) = self.boxes(selector)
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def requests(self):
        urls = [event["request"]["url"] for event in self.events_named("Network.requestWillBeSent")]
        return [url for url in urls if not url.startswith("data:")]

    def picture(self, **clip):
        """A PNG of that part of the page."""
        clip = {"scale": 1, **clip}
        reply = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(reply["data"])

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.commands)
        os.close(self.replies)
