"""Python wheels bundle UCX under other names, and open it with RTLD_LOCAL."""
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["PINWATCH_BUILD"])
PLUGIN = BUILD / "lib/libucx-user.so"


def bundle(folder, tag):
    """Copies the plugin and its UCX. The new names are as long as the old, so a plain replacement does."""
    def renamed(data):
        return re.sub(rb"libuc([sm])\.so\.0", rb"libuc\1-" + tag.encode() + b".so", data)
    paths = re.findall(r"libuc[sm]\.so\.0 => (\S+)", subprocess.check_output(["ldd", PLUGIN], text=True))
    for path in map(Path, paths):
        (folder / renamed(path.name.encode()).decode()).write_bytes(renamed(path.read_bytes()))
    (folder / f"plugin-{tag}.so").write_bytes(renamed(PLUGIN.read_bytes()))
    return folder / f"plugin-{tag}.so"


class RenamedUcx(unittest.TestCase):
    def test_each_copy_gets_its_own_events(self):
        program = "import ctypes, sys; print([ctypes.CDLL(name).count_wrong_lookups() for name in sys.argv[1:]])"
        with tempfile.TemporaryDirectory() as folder:
            plugins = [bundle(Path(folder), "a"), PLUGIN, bundle(Path(folder), "b")]
            # With no hooks of its own, a copy knows only what the preload tells it.
            environment = {"LD_PRELOAD": BUILD / "lib/libpinwatch-preload.so", "LD_LIBRARY_PATH": folder, "UCX_MEM_MMAP_HOOK_MODE": "none"}
            self.assertEqual(subprocess.check_output([sys.executable, "-c", program, *plugins], env=environment, text=True), "[0, 0, 0]\n")


if __name__ == "__main__":
    unittest.main()
