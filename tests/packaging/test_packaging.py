"""pinwatch as others get it: from the .deb, and by FetchContent."""
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["PINWATCH_BUILD"])

CONSUMER = """
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES CXX)
include(FetchContent)
FetchContent_Declare(pinwatch GIT_REPOSITORY "{url}" GIT_TAG main)
FetchContent_MakeAvailable(pinwatch)
set(CMAKE_INSTALL_RPATH $ORIGIN/../${{CMAKE_INSTALL_LIBDIR}})
add_subdirectory(examples)
install(TARGETS own-cache stale-demo)
"""


def output(*command, **more):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **more)
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def build(source, folder, *settings):
    output("cmake", "-G", "Ninja", "-S", source, "-B", folder, *settings)
    output("cmake", "--build", folder)


class Installed(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def expect_it_works(self, prefix, examples):
        run = (prefix / "bin/pinwatch", "run", "--")
        self.assertIn("3 registrations, 0 wrong", output(examples / "own-cache"))
        self.assertIn("3 invalidations", output(*run, examples / "stale-demo", "pinwatch"))
        loaded = set(re.findall(r"/\S*libpinwatch\S*", output(*run, "cat", "/proc/self/maps")))
        self.assertEqual([Path(path).is_relative_to(prefix) for path in loaded], [True] * 3)

    def test_from_the_deb(self):
        output("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", self.scratch / "packed")
        (deb,) = (self.scratch / "packed").glob("pinwatch_*.deb")
        self.assertIn("libc6", output("dpkg-deb", "--field", deb, "Depends"))
        self.assertIn("libdw1", output("dpkg-deb", "--field", deb, "Recommends"))
        version = output("dpkg-deb", "--field", deb, "Version")
        output("dpkg-deb", "--extract", deb, self.scratch / "root")
        shutil.rmtree(self.scratch / "packed")
        prefix = self.scratch / "root/usr"
        for path in prefix.rglob("*"):
            if path.is_file():
                self.assertNotIn(bytes(BUILD), path.read_bytes(), path)
        build(prefix / "share/doc/pinwatch/examples", self.scratch / "examples", f"-DCMAKE_PREFIX_PATH={prefix}")
        self.expect_it_works(prefix, self.scratch / "examples")

        flags = output("pkg-config", "--cflags", "--libs", "pinwatch", env={**os.environ, "PKG_CONFIG_PATH": prefix / "lib/pkgconfig"})
        headers = "".join(f"#include <pinwatch/{path.name}>\n" for path in prefix.glob("include/pinwatch/*.h"))
        output("cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-xc", "-", "-o", self.scratch / "user", *flags.split(),
               input=headers + "int main(void) { return pinwatch_features() < 0; }\n")
        output(self.scratch / "user", env={"LD_LIBRARY_PATH": prefix / "lib"})

        tool = prefix / "bin/pinwatch"
        self.assertEqual(output(tool, "--version"), f"pinwatch {version}")
        pages = {page.name: output("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rHY=0", page) for page in prefix.glob("share/man/*/*")}
        self.assertNotRegex("".join(pages.values()), "(?m)^troff:")
        for command in ("run", "attach", "report", "top", "doctor"):
            for option in re.findall(r"--[a-z-]+", output(tool, command, "--help")):
                self.assertIn(option, pages["pinwatch.1"])
        for variable in re.findall(r'"(PINWATCH_[A-Z_]+)"', (TOP / "runtime/settings.cpp").read_text()):
            self.assertIn(variable, pages["pinwatch-preload.7"])
        for symbol in (TOP / "tests/project/released-symbols.txt").read_text().split():
            self.assertIn(symbol.split("@")[0], pages["pinwatch.3"])

        def complete(*words):
            script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _pinwatch "$1"; echo "${COMPREPLY[@]}"'
            return output("bash", "-c", script, prefix / "share/bash-completion/completions/pinwatch", tool, *words).split()
        self.assertEqual(complete("r"), ["run", "report"])
        self.assertEqual(complete("run", "--ch"), ["--check-keys"])
        self.assertEqual(complete("run", "--protect", "o"), ["odp"])

    def test_by_fetchcontent(self):
        work = self.scratch / "work"
        shutil.copytree(TOP, work / "origin", ignore=lambda folder, names: ("build", ".git") if Path(folder) == TOP else ())
        git = ("git", "-C", work / "origin", "-c", "user.name=test", "-c", "user.email=test@example.org")
        for words in (("init", "-b", "main"), ("add", "."), ("commit", "-m", "All")):
            output(*git, *words)
        shutil.copytree(TOP / "examples", work / "consumer/examples")
        (work / "consumer/CMakeLists.txt").write_text(CONSUMER.format(url=(work / "origin").as_uri()))
        prefix = self.scratch / "prefix"
        build(work / "consumer", work / "build", f"-DCMAKE_INSTALL_PREFIX={prefix}")
        output("cmake", "--install", work / "build")
        shutil.rmtree(work)
        self.expect_it_works(prefix, prefix / "bin")


if __name__ == "__main__":
    unittest.main()
