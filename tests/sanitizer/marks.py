"""Compares the errors that the sanitizer finds in a program with the marks in its source.

A line with the comment "error: PATTERN" must head exactly one error, whose title matches that.
No other line may head one.

    marks.py TOOL SOURCE COMMAND...
"""
import html
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def run(tool, *command, flags=(), **more):
    """Gives the result, and the level, heading and title of each finding."""
    with tempfile.NamedTemporaryFile("r") as page:
        result = subprocess.run([tool, "run", "--sanitize", "--error-exitcode", "9", "--html", page.name, *flags, "--", *command],
                                capture_output=True, text=True, timeout=600, **more)
        found = re.findall(r'<section class="(\w+)">(?:<p class="site">(.*?)</p>)?<h3>.*?</span> (.*?)</h3>', page.read())
    return result, [tuple(map(html.unescape, finding)) for finding in found]


def check(tool, source, *command, **more):
    marks = {number: found[1] for number, line in enumerate(source.read_text().splitlines(), 1)
             if (found := re.search(r"(?://|/\*|#) error: (.*?)(?: \*/)?$", line))}
    result, findings = run(tool, *command, **more)
    unexpected = []
    for level, heading, title in findings:
        site = re.search(rf"{source.name}:(\d+):", heading)
        if level == "error" and not (site and re.search(marks.pop(int(site[1]), "no mark"), title)):
            unexpected.append(f"{heading} {title}")
    assert (unexpected, marks, result.returncode) == ([], {}, 9) and "finished" in result.stdout, (
        f"{result.stdout}{result.stderr}unexpected: {unexpected}\nmissing: {marks}\nstatus: {result.returncode}")
    return result, findings


if __name__ == "__main__":
    print(check(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])[0].stderr)
