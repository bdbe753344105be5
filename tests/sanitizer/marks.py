"""Compares the errors that the sanitizer finds in a program with the marks in its source.

A line with the comment "error: PATTERN" must head an error whose title matches that, and which
happened once. "3 errors: PATTERN" asks for three times. No other line may head an error.

    marks.py TOOL SOURCE COMMAND...
"""
import collections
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
    marks = {number: found for number, line in enumerate(source.read_text().splitlines(), 1)
             if (found := re.search(r"(?://|/\*) (\d*) ?errors?: (.*?)(?: \*/)?$", line))}
    expected = {number: int(mark[1] or 1) for number, mark in marks.items()}
    result, findings = run(tool, *command, **more)
    seen = collections.Counter()
    for heading, title in (finding[1:] for finding in findings if finding[0] == "error"):
        number = int(site[1]) if (site := re.search(rf"{source.name}:(\d+):", heading)) else None
        is_marked = number in marks and re.search(marks[number][2], title)
        seen[number if is_marked else f"{heading} {title}"] += int(re.search(r"(\d+) times?", title)[1])
    assert (seen, result.returncode) == (expected, 9) and "finished" in result.stdout, (
        f"{result.stdout}{result.stderr}expected: {expected}\nseen: {seen}\nstatus: {result.returncode}")
    return result, findings


if __name__ == "__main__":
    print(check(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])[0].stderr)
