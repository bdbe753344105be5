"""The HTML page, in Chromium."""
import os
import re
import shutil
import sys
import unittest

import jobs
from installed import run, scratch

try:
    from selenium import webdriver
    from selenium.webdriver.chrome.service import Service
except ImportError:
    webdriver = None
if not (webdriver and shutil.which("chromedriver")):
    print("skipped: it needs chromium, chromium-driver and python3-selenium")
    sys.exit(77)


class Page(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        options = webdriver.ChromeOptions()
        for flag in ("--headless", "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update",
                     *["--no-sandbox"] * (os.geteuid() == 0)):
            options.add_argument(flag)
        cls.browser = webdriver.Chrome(service=Service(shutil.which("chromedriver")), options=options)
        cls.addClassCleanup(cls.browser.quit)

    def show(self, trace):
        (scratch / "trace").write_text(trace)
        self.assertEqual(run("report", "--html", scratch / "page.html", scratch / "trace").returncode, 0)
        self.browser.get((scratch / "page.html").as_uri())

    def each(self, selector, expression="element.textContent"):
        return self.browser.execute_script(f"return [...document.querySelectorAll(arguments[0])].map(element => {expression})", selector)

    def test_the_ticks_are_round_and_their_labels_apart(self):
        for nanoseconds, labels in ((0, ["0"]), (7_777, ["0", *(f"{n} us" for n in range(1, 8))]), (1_234_567_890, ["0", "200 ms", "400 ms", "600 ms", "800 ms", "1 s", "1.2 s"]),
                                    (86_399 * 10**9, ["0", "20000 s", "40000 s", "60000 s", "80000 s"])):
            self.show("".join(jobs.event("registration", 0, pins=True, time=time, start=start << 20) for start, time in enumerate((0, 0, nanoseconds))))
            self.assertEqual(self.each("text"), ["0 B", "64 KiB", "128 KiB", "192 KiB", "256 KiB", *labels])
            (chart,), boxes = (self.each(selector, "element.getBoundingClientRect()") for selector in ("svg", "text"))
            for index, box in enumerate(boxes):
                self.assertTrue(chart["left"] <= box["left"] < box["right"] <= chart["right"] and box["bottom"] <= chart["bottom"], box)
                self.assertFalse([other for other in boxes[:index] if other["left"] < box["right"] and box["left"] < other["right"]
                                  and other["top"] < box["bottom"] and box["top"] < other["bottom"]], box)

    def test_a_finding_is_headed_by_the_users_line_and_fits_a_narrow_window(self):
        self.show("".join(jobs.in_flight(rank) for rank in range(0, 200, 2)))
        self.browser.set_window_size(500, 800)
        (section,) = self.each("section.error", "element.innerText")
        self.assertRegex(section, r"\A/src/app.c:41: in drop, ranks 0, 2, .*, 198:\s+error: a buffer was freed")
        self.assertNotIn("ucp_step", section)
        self.assertEqual(self.each("html", "element.scrollWidth <= element.clientWidth"), [True])

    def test_names_stay_text(self):
        hostile = "</pre></p><img src=x onerror=alert(1)><script>document.title=1</script>"
        self.show(re.sub("/src/app.c|node0", hostile, jobs.in_flight(0) + jobs.event("registration", 0, pins=True)))
        self.assertEqual((self.each("img, script"), self.browser.title), ([], "pinwatch report"))
        self.assertIn(hostile, self.each(".site")[0])


if __name__ == "__main__":
    unittest.main()
