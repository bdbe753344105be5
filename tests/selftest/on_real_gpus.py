"""Runs `pinwatch selftest` on each GPU of this machine, and says skipped if it has none."""
import os
import re
import subprocess
import sys
from pathlib import Path

selftest = [Path(os.environ["PINWATCH_BUILD"]) / "bin/pinwatch", "selftest"]
# The message for an unknown name lists the devices.
unknown = subprocess.run([*selftest, "--device", "none"], capture_output=True, text=True)
assert unknown.returncode == 2, unknown.stderr
gpus = re.findall(r"\bgpu\d*\b", unknown.stderr)
if not gpus:
    print("skipped: needs NVIDIA's driver and a GPU")
    sys.exit(77)
sys.exit(subprocess.run([*selftest, "--verbose", *(f"--device={gpu}" for gpu in gpus)]).returncode)
