"""The tool, from a copy that was installed and then moved to a path with a space."""
import atexit
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

BUILD = Path(os.environ["PINWATCH_BUILD"])
SUBJECT = BUILD / "tests/subject"
SOURCE = Path(__file__).with_name("subject.c")

scratch = Path(tempfile.mkdtemp())
scratch.chmod(0o755)
atexit.register(shutil.rmtree, scratch)
subprocess.run(["cmake", "--install", BUILD, "--prefix", scratch / "first"], check=True, capture_output=True)
prefix = (scratch / "first").rename(scratch / "moved here")
tool = prefix / "bin/pinwatch"


def run(*words, env=None, **more):
    return subprocess.run([tool, *words], env={**os.environ, **(env or {})}, capture_output=True,
                          text=True, errors="replace", timeout=600, **more)


def read(path, types=("invalidation", "release", "lost")):
    return [event for event in map(json.loads, path.read_text().splitlines()) if event["type"] in types]


def trace(*command, flags=(), env=None):
    path = scratch / "trace.jsonl"
    result = run("run", *flags, "--json", path, "--", *command, env=env)
    assert result.returncode == 0, result.stderr
    return result, read(path)


def size(event):
    return int(event["end"], 16) - int(event["start"], 16)


def line_of(mark):
    return next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if mark in line)


def unwrapped(text):
    return " ".join(text.split())
