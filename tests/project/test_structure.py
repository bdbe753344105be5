"""The layers, and what the libraries need and export."""
import os
import re
import subprocess
import unittest
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
LIB = Path(os.environ["PINWATCH_BUILD"]) / "lib"

MAY_INCLUDE = {
    "base": set(),
    "notifier": {"base"},
    "hooks": {"base", "notifier"},
    "cache": {"base", "notifier"},
    "adapters": {"base", "notifier", "hooks", "cache"},
    "tools": {"base", "notifier", "cache"},
    "examples": set(),
}


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def exported(library):
    return {line.split()[-1] for line in output("nm", "-D", "--defined-only", LIB / library).splitlines()}


class Structure(unittest.TestCase):
    def test_includes_follow_the_layers(self):
        for layer, below in MAY_INCLUDE.items():
            files = [path for path in (TOP / layer).rglob("*") if path.suffix in (".h", ".cpp", ".c")]
            self.assertTrue(files, layer)
            for path in files:
                for name in re.findall(r'#\s*include\s*["<]([^">]+)', path.read_text()):
                    first = name.split("/")[0]
                    if first in (*MAY_INCLUDE, "tests", ".."):
                        self.assertIn(first, below | {layer}, f"{path} includes {name}")

    def test_the_libraries_load_with_libc_and_the_unwinder_alone(self):
        for library in ("libpinwatch.so", "libpinwatch-preload.so"):
            needed = set(re.findall(r"NEEDED\s+(\S+?)\.so", output("objdump", "-p", LIB / library)))
            self.assertIn("libc", needed)
            others = {name for name in needed if not name.startswith("ld-linux")}
            self.assertLessEqual(others, {"libc", "libgcc_s", "libpinwatch"})

    def test_thread_local_storage_never_goes_through_the_loader_which_allocates(self):
        for layer in ("base", "notifier", "hooks", "cache", "adapters"):
            objects = list((LIB.parent / layer).rglob("*.o"))
            self.assertTrue(objects, layer)
            self.assertNotRegex(output("readelf", "--relocs", "--wide", *objects), "TLSGD|TLSLD|TLSDESC")

    def test_the_library_needs_no_static_tls(self):
        self.assertNotIn("STATIC_TLS", output("readelf", "--dynamic", LIB / "libpinwatch.so"))

    def test_the_library_reaches_its_own_functions_and_data_directly(self):
        self.assertNotIn("pinwatch", output("readelf", "--relocs", "--wide", LIB / "libpinwatch.so"))

    def test_exports_are_the_header_and_the_hooks(self):
        header = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in TOP.glob("include/pinwatch/*.h")), flags=re.S)
        declared = set(re.findall(r"\b(pinwatch_\w+)\(", header)) - {"pinwatch_release_inline"}
        tables = re.findall(r"Symbols =.*?\}\);", (TOP / "hooks/symbols.h").read_text(), re.S)
        hooks = set(re.findall(r'"(\w+)"', "".join(tables)))
        symbols = exported("libpinwatch.so")
        self.assertEqual({name.split("@@")[0] for name in symbols if re.search(r"@@PINWATCH_\d", name)}, declared)
        self.assertEqual({name for name in symbols if "PINWATCH_" not in name}, hooks)
        self.assertLessEqual(hooks, exported("libpinwatch-preload.so"))

    def test_no_released_symbol_is_gone_or_has_another_version(self):
        released = set(Path(__file__).with_name("released-symbols.txt").read_text().split())
        self.assertIn("pinwatch_acquire@PINWATCH_0.1", released)
        self.assertEqual(released - {name.replace("@@", "@") for name in exported("libpinwatch.so")}, set())
        self.assertRegex(output("objdump", "-p", LIB / "libpinwatch.so"), r"SONAME\s+libpinwatch.so.0\n")


if __name__ == "__main__":
    unittest.main()
