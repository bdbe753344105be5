"""Runs generated programs with and without the preload. See program.cpp.

    compare.py PROGRAM PRELOAD SEEDS STEPS

Their output must be equal, and the kernel registrations no more, but for the trial's.
The one exception is an mremap that is refused only without the preload.
Seeds take the settings in turn. Each program also runs under the sanitizer, from the tool beside the
preload, where it must give the same output and no finding but those of its deliberate mistakes.
"""
import os
import re
import subprocess
import sys
from pathlib import Path

# Whether the program makes raw calls, the libraries that it has either way, and pinwatch's variables.
SETTINGS = [
    (False, "", {}),
    (True, "", {}),
    (False, "", {"PINWATCH_SOURCES": "hooks"}),
    (False, "libjemalloc.so.2", {"MALLOC_CONF": "dirty_decay_ms:0"}),
    (True, "", {"PINWATCH_STRICT": "1", "PINWATCH_MAX_PINNED": "512K"}),
]
# Before its first window a process tries the device, with one registration of its own pages.
OF_THE_TRIAL = 1
ON_PURPOSE = Path(__file__).with_name("on-purpose.suppressions")


def run(command, libraries, variables):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600,
                          env={**os.environ, **variables, "LD_PRELOAD": libraries})
    *lines, registrations = done.stdout.splitlines() or ["0"]
    return [*lines, f"exit status {done.returncode}"], int(registrations), done.stderr


def differences(alone, other, name):
    return [f"alone:     {one}\n{name}: {two}" for one, two in zip(alone, other) if two not in (one, one.replace(" (refused)", ""))][:1]


def main(program, preload, seeds, steps):
    tool = Path(preload).parents[1] / "bin/pinwatch"
    failed, totals = 0, [0, 0]
    for seed in range(int(seeds)):
        raw, libraries, variables = SETTINGS[seed % len(SETTINGS)]
        command = [program, str(seed), steps, *["raw"] * raw]
        (alone, most, _), (preloaded, made, said) = (run(command, f"{first}:{libraries}", variables) for first in ("", preload))
        totals = [totals[0] + most, totals[1] + made]
        print(said, end="", file=sys.stderr)
        sanitized, _, findings = run([tool, "run", "--sanitize", "--suppressions", ON_PURPOSE, "--", *command], libraries, variables)
        faults = differences(alone, preloaded, "preloaded") + differences(alone, sanitized, "sanitized")
        if not re.fullmatch(r"pinwatch: summary: [^:]*", findings):
            faults.append(f"the sanitizer says:\n{findings}")
        if alone[-1] != "exit status 0" or "WRONG" in "".join(alone):
            faults.append("the program is wrong without the preload")
        if made > most + OF_THE_TRIAL:
            faults.append(f"{made} kernel registrations in place of {most}")
        for fault in faults:
            print(f"FAILED: {' '.join(command)} with {libraries} {variables}\n{fault}")
        failed += bool(faults)
    print(f"{failed} of {seeds} programs differ. Kernel registrations: {totals[0]} alone, {totals[1]} with the preload.")
    # Fewer show that the preload was in effect. With fork protection it caches nothing.
    return 1 if failed or (totals[1] < totals[0]) == ("RDMAV_FORK_SAFE" in os.environ) else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
