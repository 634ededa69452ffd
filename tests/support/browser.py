"""Headless Chromium, which can resolve no name and so reaches nothing."""

import json
import os

from selenium import webdriver

from tests.support.programs import need

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = need("chromium", "a browser")
        for flag in _FLAGS:
            options.add_argument(flag)
        if os.geteuid() == 0:  # it refuses to start as root without
            options.add_argument("--no-sandbox")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        super().__init__(options, webdriver.ChromeService(need("chromedriver", "a browser's driver")))

    def show(self, page, width=1280, height=900, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.get_log("performance")
        self.get(page.as_uri())
        self._wait_for_a_frame()
        return self

    def all(self, selector):
        return self.find_elements("css selector", selector)

    def one(self, selector):
        return self.find_element("css selector", selector)

    def texts(self, selector):
        """Also of what is folded away."""
        script = "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent)"
        return [" ".join(text.split()) for text in self.execute_script(script, selector)]

    def rows(self, selector):
        script = (
            "return [...document.querySelectorAll(arguments[0])].map(row => [...row.cells].map(c => c.textContent))"
        )
        return [[" ".join(cell.split()) for cell in row] for row in self.execute_script(script, f"{selector} tr")]

    def point_at(self, element):
        """Return the lines of the tip that this brings up."""
        self.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        self._wait_for_a_frame()
        webdriver.ActionChains(self, duration=0).move_to_element(element).perform()
        script = "return [...document.querySelectorAll('#tip:not([hidden]) div')].map(row => row.innerText)"
        return [" ".join(line.split()) for line in self.execute_script(script)]

    def complaints(self):
        return [entry["message"] for entry in self.get_log("browser")]

    def requests(self):
        """Those since `show`, but for what the page holds itself."""
        events = [json.loads(entry["message"])["message"] for entry in self.get_log("performance")]
        urls = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
        return [url for url in urls if not url.startswith(("data:", "chrome:"))]

    def _wait_for_a_frame(self):
        self.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
