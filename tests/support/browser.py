"""Headless Chromium, which can resolve no name and so reaches nothing."""

import json
import os
from types import SimpleNamespace

from selenium import webdriver

from tests.support.programs import need

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--blink-settings=primaryHoverType=2,availableHoverTypes=2",  # or it has no mouse, being headless
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
PHONE = {"width": 390, "height": 720, "touch": True}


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

    def show(self, page, width=1280, height=800, scheme="light", touch=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": touch}
        self.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": touch})
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.get_log("performance")
        self.get(page.as_uri())
        self.wait_for_a_frame()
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
        self.box(element, scrolls=True)
        webdriver.ActionChains(self, duration=0).move_to_element(element).perform()
        return self.tip()

    def press(self, *keys):
        """Return the lines of the tip after these keys, which go to what has the focus."""
        webdriver.ActionChains(self, duration=0).send_keys(*keys).perform()
        return self.tip()

    def touch(self, *places):
        """Put a finger on the first place in the window, slide it through the others, and lift it."""
        for number, (x, y) in enumerate(places):
            event = {"type": "touchMove" if number else "touchStart", "touchPoints": [{"x": x, "y": y}]}
            self.execute_cdp_cmd("Input.dispatchTouchEvent", event)
        self.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        self.wait_for_a_frame()
        return self.tip()

    def box(self, element, scrolls=False):
        """Its place in the window, with `left`, `right`, `top`, `bottom`, `width` and `height`."""
        if scrolls:
            self.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
            self.wait_for_a_frame()
        return SimpleNamespace(**self.execute_script("return arguments[0].getBoundingClientRect().toJSON()", element))

    def tip(self):
        script = "return [...document.querySelectorAll('#tip:not([hidden]) div')].map(row => row.innerText)"
        return [" ".join(line.split()) for line in self.execute_script(script)]

    def complaints(self):
        return [entry["message"] for entry in self.get_log("browser")]

    def requests(self):
        """Those since `show`, but for what the page holds itself."""
        events = [json.loads(entry["message"])["message"] for entry in self.get_log("performance")]
        urls = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
        return [url for url in urls if not url.startswith(("data:", "chrome:"))]

    def wait_for_a_frame(self):
        self.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
