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

USER = r"""
#include <stdio.h>
int main(void) {
  printf("%d.%d.%d\n", PINWATCH_VERSION_MAJOR, PINWATCH_VERSION_MINOR, PINWATCH_VERSION_PATCH);
  return pinwatch_version() != PINWATCH_VERSION || pinwatch_features() < 0 || (pinwatch_features() & PINWATCH_HAS_HOOKS) == 0;
}
"""

USER_OF_THE_ARCHIVE = """
cmake_minimum_required(VERSION 3.20)
project(user LANGUAGES C)
find_package(pinwatch {version} EXACT REQUIRED)
add_executable(user user.c)
target_link_libraries(user PRIVATE pinwatch::static)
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
        self.assertEqual([Path(path).is_relative_to(prefix) for path in loaded], [True] * 4)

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

        headers = "".join(f"#include <pinwatch/{path.name}>\n" for path in prefix.glob("include/pinwatch/*.h"))
        (self.scratch / "user.c").write_text(headers + USER)
        for package, loader in (("pinwatch", {"LD_LIBRARY_PATH": prefix / "lib"}), ("pinwatch-static", {})):
            def pkg_config(*options):
                return output("pkg-config", *options, package, env={**os.environ, "PKG_CONFIG_PATH": prefix / "lib/pkgconfig"})
            output("cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "user.c", "-o", "user", *pkg_config("--cflags", "--libs").split(), cwd=self.scratch)
            self.assertEqual([output(self.scratch / "user", env=loader), pkg_config("--modversion")], [version] * 2)
        output("cc", "-static", "user.c", "-o", "user", *pkg_config("--cflags", "--libs").split(), cwd=self.scratch)
        self.assertIn("links glibc statically", subprocess.run([self.scratch / "user"], capture_output=True, text=True).stderr)
        (self.scratch / "CMakeLists.txt").write_text(USER_OF_THE_ARCHIVE.format(version=version.strip()))
        build(self.scratch, self.scratch / "static", f"-DCMAKE_PREFIX_PATH={prefix}")
        self.assertEqual(output(self.scratch / "static/user", env={}), version)

        tool = prefix / "bin/pinwatch"
        self.assertEqual(output(tool, "--version"), f"pinwatch {version}")
        pages = {page.name: output("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rHY=0", page, cwd=prefix / "share/man") for page in prefix.glob("share/man/*/*")}
        self.assertNotRegex("".join(pages.values()), "(?m)^troff:")
        for command in ("run", "attach", "report", "top", "doctor", "selftest"):
            for option in re.findall(r"--[a-z-]+", output(tool, command, "--help")):
                self.assertIn(option, pages["pinwatch.1"])
        for variable in re.findall(r'"(PINWATCH_[A-Z_]+)"', (TOP / "runtime/settings.cpp").read_text()):
            self.assertIn(variable, pages["pinwatch-preload.7"])
        symbols = [line.split("@PINWATCH_") for line in (TOP / "tests/project/released-symbols.txt").read_text().split()]
        for name, _ in symbols:
            self.assertIn(name, pages["pinwatch.3"])
            self.assertRegex(pages[f"{name}.3"], rf"(?s)\nSYNOPSIS\n.*\b{name}\(.*\nERRORS\n")
        self.assertEqual(max(tuple(map(int, since.split("."))) for _, since in symbols), tuple(map(int, version.split(".")[:2])))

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
        self.assertEqual({path.name for path in prefix.glob("bin/*")}, {"own-cache", "stale-demo"})
        self.assertEqual({path.name.split(".")[0] for top in (prefix, work / "build") for path in top.rglob("libpinwatch*.so*")}, {"libpinwatch"})
        self.assertEqual([path.name for path in prefix.glob("share/**/*") if path.is_file()], ["copyright"])
        build(work / "consumer", work / "build", "-DPINWATCH_BUILD_TOOL=ON")
        output("cmake", "--install", work / "build")
        shutil.rmtree(work)
        self.expect_it_works(prefix, prefix / "bin")


if __name__ == "__main__":
    unittest.main()
