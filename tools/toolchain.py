"""Finds the C++ compiler, and asks it what it builds for. setup.py takes its commands from here.

Nothing is inferred from the building machine, so cross builds and universal ones need no rules of their own.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

OLDEST_GCC, OLDEST_CLANG = 11, 14
SOURCES = Path(__file__).resolve().parents[1] / "src"
ON_WINDOWS = os.name == "nt"
_WHAT_TO_INSTALL = (
    f"Clang {OLDEST_CLANG} or later: install LLVM and Visual Studio's C++ build tools, or LLVM-MinGW"
    if ON_WINDOWS
    else f"GCC {OLDEST_GCC} or later, or Clang {OLDEST_CLANG} or later: install one, and name it in CXX"
)


class ToolchainError(Exception):
    """The message is one line, and says what to do."""


@dataclass(frozen=True)
class Target:
    """A compiler that is aimed at one processor architecture."""

    compiler: list[str]
    macros: dict[str, str]  # what it defines after reading runtime/cpu.hpp
    architecture: str = ""  # named only for Apple's compilers, which may build several

    @property
    def instruction_sets(self) -> list[str]:
        return self.macros["FC_INSTRUCTION_SETS"].strip('"').split()

    @property
    def is_windows(self) -> bool:
        return "_WIN32" in self.macros

    @property
    def is_apple(self) -> bool:
        return "__APPLE__" in self.macros

    def compile_command(self) -> list[str]:
        given = flags("CPPFLAGS") + (flags("CXXFLAGS") or flags("CFLAGS"))
        # Python's headers set MS_WIN64 themselves only for Microsoft's compiler and its imitators.
        system = ["-DMS_WIN64="] if self.is_windows else ["-fPIC", "-fvisibility=hidden", "-pthread"]
        return [*self.compiler, *without_architectures(given), *system]

    def link_command(self, objects: list[str]) -> list[str]:
        if self.is_apple:
            system = ["-bundle", "-undefined", "dynamic_lookup"]
        elif self.is_windows:  # static, since Windows has no C++ library of its own
            system = ["-shared", "-lpython3", *["-static", "-pthread", "-s"] * ("__MINGW32__" in self.macros)]
        else:
            system = ["-shared", "-pthread"]
        return [*self.compiler, *objects, *without_architectures(flags("LDFLAGS")), *system]


def flags(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    return shlex.split(text.replace("\\", "/") if ON_WINDOWS else text)  # or they would be escapes


def without_architectures(words: list[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for previous, word in pairs if "-arch" not in (previous, word)]


def find_targets() -> list[Target]:
    """One target, or one for each part of a universal binary."""
    compiler = without_architectures(flags("CXX")) or _usual_compiler()
    native = _probe(compiler)
    if not native.is_apple:
        return [native]
    if oldest_macos := sysconfig.get_config_var("MACOSX_DEPLOYMENT_TARGET"):
        os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", str(oldest_macos))
    wanted = os.environ.get("ARCHFLAGS", sysconfig.get_config_var("CFLAGS") or "")
    names = dict.fromkeys(re.findall(r"-arch\s+(\S+)", wanted))
    return [_probe([*compiler, "-arch", name], name) for name in names] or [native]


def _usual_compiler() -> list[str]:
    if ON_WINDOWS:  # LLVM's installer leaves the PATH alone unless it is told otherwise
        choices = [["clang++"], [os.path.expandvars(r"%ProgramFiles%\LLVM\bin\clang++.exe")]]
    else:
        choices = [shlex.split(sysconfig.get_config_var("CXX") or "c++"), ["c++"], ["clang++"]]
    return next((choice for choice in choices if shutil.which(choice[0])), choices[0])


def _probe(compiler: list[str], architecture: str = "") -> Target:
    name = " ".join(compiler)
    command = compiler + without_architectures(flags("CPPFLAGS") + flags("CXXFLAGS"))
    command += ["-dM", "-E", "-x", "c++", f"-I{SOURCES}", str(SOURCES / "runtime" / "cpu.hpp")]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        raise ToolchainError(f"`{name}` was not found. fastconv needs {_WHAT_TO_INSTALL}") from None
    macros = dict(re.findall(r"^#define (\w+) ?(.*)$", answer.stdout, re.MULTILINE))
    if "__clang__" in macros:
        family, version, oldest = "Clang", int(macros["__clang_major__"]), OLDEST_CLANG
    else:
        family, version, oldest = "GCC", int(macros.get("__GNUC__", 0)), OLDEST_GCC
    if 0 < version < oldest:
        raise ToolchainError(f"`{name}` is {family} {version}. fastconv needs {_WHAT_TO_INSTALL}")
    if answer.returncode or not version:
        cause = next((line for line in answer.stderr.splitlines() if "error" in line), "not GCC or Clang")
        raise ToolchainError(f"`{name}` cannot be used ({cause.strip()}). fastconv needs {_WHAT_TO_INSTALL}")
    if "_WIN32" in macros and family == "GCC":
        raise ToolchainError("GCC misaligns AVX vectors on Windows: install Clang, and name it in CXX")
    return Target(compiler, macros, architecture)
