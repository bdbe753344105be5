"""The layers, the conventions of the source, and what the libraries need and export."""
import os
import re
import subprocess
import unittest
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
LIB = Path(os.environ["PINWATCH_BUILD"]) / "lib"

MAY_INCLUDE = {
    "kernel": set(),
    "base": {"kernel"},
    "trace": {"base"},
    "runtime": {"base", "trace"},
    "notifier": {"base", "trace", "runtime"},
    "hooks": {"base", "trace", "runtime", "notifier"},
    "cache": {"base", "trace", "runtime", "notifier"},
    "grants": {"base", "trace", "runtime", "notifier", "cache"},
    "adapters": {"base", "trace", "runtime", "notifier", "hooks", "cache", "grants"},
    "tools": {"base", "trace", "runtime", "examples"},
    "examples": set(),
}
LIBRARY_LAYERS = [layer for layer in MAY_INCLUDE if layer not in ("kernel", "tools", "examples")]

# The headers that other layers may include. All those of base/ and runtime/ are public.
PUBLIC = {
    "kernel": {"interface.h"},
    "trace": {"format.h", "line.h", "trace.h"},
    "notifier": {"notifier.h", "mode.h", "watch.h", "mapping_info.h", "failed_registration.h",
                 "hooked_call.h", "hook_status.h", "gpu/gpu.h", "gpu/interception.h",
                 "module/counter.h", "userfaultfd/joining.h"},
    "hooks": {"extensions.h"},
    "cache": {"client.h", "handle.h", "rights.h"},
    "grants": {"client.h"},
}

# The parts of notifier/, lowest first. Each includes only its own header and those of earlier parts.
NOTIFIER_ORDER = """change mode watch mapping_info hook_callbacks backlog in_flight_unmaps registry hook_status source
    userfaultfd/record userfaultfd/whole_mappings userfaultfd/joining userfaultfd/pause userfaultfd/source module/counter module/source
    gpu/driver gpu/cuda gpu/gpu gpu/interception gpu/buffers gpu/source gpu/calls hooked_call lost_pins failed_registration notifier start api""".split()

# Words that mean nothing to an RDMA engineer. docs/glossary.md has those that we use.
PRIVATE_WORDS = re.compile(r"(?<![a-z])(ladders?|rungs?|gates?|(un)?doubt[a-z]*|(un)?announc[a-z]*|janitors?|chores?|tend(s|ed|ing)?|shed(s|ding)?|"
                           r"companions?|survey[a-z]*|foreign|mirror[a-z]*|bait|blind[a-z]*|handed|vouch[a-z]*|doomed|moods?)(?![a-z])")


def sources(*layers):
    files = [path for layer in layers for path in (TOP / layer).rglob("*") if path.suffix in (".h", ".hpp", ".cpp", ".c")]
    assert files, layers
    return files


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def exported(library):
    return {line.split()[-1] for line in output("nm", "-D", "--defined-only", LIB / library).splitlines()}


class Structure(unittest.TestCase):
    def test_includes_follow_the_layers(self):
        for layer, below in MAY_INCLUDE.items():
            for path in sources(layer):
                for name in re.findall(r'#\s*include\s*["<]([^">]+)', path.read_text()):
                    first = name.split("/")[0]
                    if first in (*MAY_INCLUDE, "tests", ".."):
                        self.assertIn(first, below | {layer}, f"{path} includes {name}")
                    if first in PUBLIC and first != layer:
                        self.assertIn(name.split("/", 1)[1], PUBLIC[first], f"{path} includes the private {name}")

    def test_only_the_selftest_of_the_tool_uses_the_examples(self):
        users = {path.relative_to(TOP).parts[1] for path in sources("tools") if '#include "examples/' in path.read_text()}
        self.assertEqual(users, {"selftest"})

    def test_includes_inside_the_notifier_point_one_way(self):
        for path in sources("notifier"):
            own = NOTIFIER_ORDER.index(str(path.relative_to(TOP / "notifier").with_suffix("")))
            for name in re.findall(r'#include "notifier/(.*)\.h"', path.read_text()):
                self.assertLessEqual(NOTIFIER_ORDER.index(name), own, f"{path} includes {name}")

    def test_only_its_own_folder_and_the_doctor_use_userfaultfd(self):
        users = {str(path.relative_to(TOP)) for path in sources(*MAY_INCLUDE) if "userfaultfd::" in path.read_text()}
        self.assertEqual(users, {"notifier/userfaultfd/source.cpp", "notifier/userfaultfd/whole_mappings.cpp", "tools/commands/doctor.cpp"})

    def test_no_folder_has_more_than_25_files(self):
        for layer in (*MAY_INCLUDE, "tests"):
            for folder in (TOP / layer, *(path for path in (TOP / layer).rglob("*") if path.is_dir())):
                self.assertLessEqual(sum(path.is_file() for path in folder.iterdir()), 25, folder)

    def test_no_private_word_is_used(self):
        uses = []
        for path in (*sources(*MAY_INCLUDE, "include", "tests"), *TOP.glob("*.md"), *TOP.glob("docs/**/*.[m137]*"), *TOP.glob("tests/model/*.pml")):
            words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.read_text()).lower()
            words = re.sub('["`]rung["`]', "", words)  # a released field of `pinwatch doctor --json`
            uses += [f"{path.relative_to(TOP)}: {found[0]}" for found in PRIVATE_WORDS.finditer(words)]
        self.assertEqual(uses, [])

    def test_the_manuals_links_lead_somewhere_and_its_transport_is_the_tested_one(self):
        def anchors(page):
            return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", page.read_text())}
        for page in (*TOP.glob("*.md"), *TOP.glob("docs/*.md")):
            for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
                target = page.parent / name if name else page
                self.assertTrue(target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {name}#{anchor}")
        excerpts = re.findall(r"```c\n(.*?)```", (TOP / "docs/walk-through-transport.md").read_text(), re.S)
        self.assertGreater(len(excerpts), 2)
        for excerpt in excerpts:
            self.assertIn("".join(excerpt.split()), "".join((TOP / "examples/transport.c").read_text().split()))

    def test_a_private_symbol_is_exported_only_if_an_adapter_or_the_tool_needs_it(self):
        def private(library, which):
            return set(re.findall(r" \w (.*?)@+PINWATCH_PRIVATE", output("nm", "-DC", which, LIB / library)))
        self.assertIn("pinwatch::notifier::start()", private("libpinwatch.so", "--defined-only"))
        self.assertEqual(private("libpinwatch.so", "--defined-only"), {"pinwatch_private_hook_verdict"}.union(
            *(private(f"libpinwatch-{adapter}.so", "--undefined-only") for adapter in ("preload", "ummunotify"))))

    def test_the_libraries_load_with_libc_and_the_unwinder_alone(self):
        for library in ("libpinwatch.so", "libpinwatch-preload.so"):
            needed = set(re.findall(r"NEEDED\s+(\S+?)\.so", output("objdump", "-p", LIB / library)))
            self.assertIn("libc", needed)
            others = {name for name in needed if not name.startswith("ld-linux")}
            self.assertLessEqual(others, {"libc", "libgcc_s", "libpinwatch"})

    def test_thread_local_storage_never_goes_through_the_loader_which_allocates(self):
        for layer in LIBRARY_LAYERS:
            objects = list((LIB.parent / layer).rglob("*.o"))
            self.assertTrue(objects, layer)
            self.assertNotRegex(output("readelf", "--relocs", "--wide", *objects), "TLSGD|TLSLD|TLSDESC")

    def test_the_library_needs_no_static_tls(self):
        self.assertNotIn("STATIC_TLS", output("readelf", "--dynamic", LIB / "libpinwatch.so"))

    def test_the_library_reaches_its_own_functions_and_data_directly(self):
        self.assertNotIn("pinwatch", output("readelf", "--relocs", "--wide", LIB / "libpinwatch.so"))

    def test_the_library_exports_its_header_and_no_other_name(self):
        header = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in TOP.glob("include/pinwatch/*.h")), flags=re.S)
        declared = set(re.findall(r"\b(pinwatch_\w+)\(", header)) - {"pinwatch_release_inline"}
        symbols = exported("libpinwatch.so")
        self.assertEqual({name.split("@@")[0] for name in symbols if re.search(r"@@PINWATCH_\d", name)}, declared)
        self.assertEqual({name for name in symbols if "PINWATCH_" not in name}, set())

    def test_the_archive_has_the_same_functions_and_a_plugin_exports_none_of_its_names(self):
        rows = [line.split() for line in output("readelf", "--syms", "--wide", LIB / "libpinwatch.a").splitlines()]
        defined = {(row[5], row[7]) for row in rows if len(row) == 8 and row[4] in ("GLOBAL", "WEAK", "UNIQUE") and row[6] != "UND"}
        self.assertEqual(defined, {("HIDDEN", name.split("@@")[0]) for name in exported("libpinwatch.so") if re.search(r"@@PINWATCH_\d", name)})

    def test_each_constructor_of_the_archive_comes_before_those_of_its_user(self):
        sections = re.findall(r" \.init_array\S*", output("readelf", "--sections", "--wide", LIB / "libpinwatch.a"))
        self.assertEqual(set(sections), {f" .init_array.0009{step}" for step in range(1, 5)})

    def test_the_preload_has_only_the_loaders_names_of_libc(self):
        libc = output("cc", "-print-file-name=libc.so.6").strip()
        def names(library):
            return {name.split("@")[0] for name in exported(library)}
        self.assertEqual(names("libpinwatch-preload.so") & names(libc), {"dlopen", "dlsym", "dlvsym"})
        self.assertEqual(names("libpinwatch-sanitizer.so") & names(libc), {"free", "realloc"})

    def test_the_preload_exports_each_function_of_its_version_script(self):
        named = set(re.findall(r"\b((?:ibv|mlx5dv|fi)_\w+);", (TOP / "cmake/libpinwatch-preload.map").read_text()))
        self.assertIn("ibv_reg_mr_ex", named)
        self.assertEqual(named - {name.split("@@")[0] for name in exported("libpinwatch-preload.so")}, set())

    def test_no_released_symbol_is_gone_or_has_another_version(self):
        released = set(Path(__file__).with_name("released-symbols.txt").read_text().split())
        self.assertIn("pinwatch_acquire@PINWATCH_0.1", released)
        self.assertEqual(released - {name.replace("@@", "@") for name in exported("libpinwatch.so")}, set())
        self.assertRegex(output("objdump", "-p", LIB / "libpinwatch.so"), r"SONAME\s+libpinwatch.so.0\n")


if __name__ == "__main__":
    unittest.main()
