"""Builds the extension: the runtime once, and every kernel once for each instruction set."""

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

sys.path.insert(0, str(Path(__file__).parent / "tools"))
from toolchain import Target, ToolchainError, find_targets, flags

# Contraction is spelled out because compilers differ in their default. Fast-math would change the
# floating-point state of the whole process, and -march=native would make the wheel unportable.
COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-Wall", "-DNDEBUG", "-ffp-contract=fast", "-Isrc"]
# CXXFLAGS come before ours, so a checked build (see tools/) needs a variable that comes after them.
EXTRA_FLAGS = flags("FASTCONV_CXXFLAGS")
# Packing neighbouring scalars into vectors only stalls the loads that follow; loops are still vectorised.
KERNEL_FLAGS = ["-fno-tree-slp-vectorize", "-fno-exceptions", "-fno-strict-aliasing", "-fno-math-errno"]
# runtime/cpu.hpp says which of these a processor architecture gets.
ISA_FLAGS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has none
BINDING_FLAGS = ["-O2", "-fwrapv", "-fno-strict-aliasing", *["-DPy_LIMITED_API=0x030B0000"] * STABLE_ABI]


def files(pattern: str) -> list[Path]:
    return sorted(Path("src").glob(pattern))


def run(*command: str | Path) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words).returncode:
        raise CompileError(f"this command failed: {shlex.join(words)}")


class BuildKernels(build_ext):
    """Calls the compiler itself, because on Windows setuptools would call Microsoft's."""

    @cached_property
    def targets(self) -> list[Target]:
        try:
            return find_targets()
        except ToolchainError as error:
            raise PlatformError(str(error)) from None

    def get_ext_filename(self, fullname: str) -> str:
        if sysconfig.get_platform().startswith("win"):  # as a cross build's is too
            suffix = ".pyd" if STABLE_ABI else sysconfig.get_config_var("EXT_SUFFIX")
            return os.path.join(*fullname.split(".")) + suffix
        return super().get_ext_filename(fullname)

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        parts = [self.build_for(target) for target in self.targets]
        if len(parts) > 1:
            run("lipo", "-create", *parts, "-output", output)
        else:
            output.unlink(missing_ok=True)  # writing into it would crash a process that has it loaded
            self.copy_file(str(parts[0]), str(output))

    def build_for(self, target: Target) -> Path:
        folder = Path(self.build_temp, target.architecture)
        folder.mkdir(parents=True, exist_ok=True)

        def compile_file(source: Path, group: str, *options: str) -> str:
            compiled = folder / group / f"{source.parent.name}_{source.stem}.o"
            compiled.parent.mkdir(exist_ok=True)
            run(
                *target.compile_command(), *COMMON_FLAGS, *options, *EXTRA_FLAGS, "-c", source, "-o", compiled
            )
            return str(compiled)

        includes = [f"-I{path}" for path in self.include_dirs]
        jobs: list[Callable[[], str]] = [
            lambda: compile_file(translate_binding(folder), "common", *BINDING_FLAGS, *includes),
            *(
                partial(compile_file, source, isa, f"-DFC_ISA={isa}", *KERNEL_FLAGS, *ISA_FLAGS[isa])
                for source in files("kernels/**/*.cpp")
                for isa in target.instruction_sets
            ),
            *(partial(compile_file, source, "common") for source in files("runtime/*.cpp")),
            lambda: compile_file(write_checksum(folder), "common"),
        ]
        with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
            objects = list(pool.map(lambda job: job(), jobs))
        library = folder / "_fastconv.library"
        search = [f"-L{path}" for path in self.library_dirs if target.is_windows]
        run(*target.link_command(objects), *search, *EXTRA_FLAGS, "-o", library)
        return library


def translate_binding(folder: Path) -> Path:
    translated, sources = folder / "_fastconv.cpp", [*files("*.pyx"), *files("bindings/*.pxi")]
    if not translated.exists() or translated.stat().st_mtime <= max(path.stat().st_mtime for path in sources):
        options = ["--cplus", "--module-name", "fastconv._fastconv"]
        run(sys.executable, "-m", "cython", *options, "src/_fastconv.pyx", "-o", translated)
    return translated


def write_checksum(folder: Path) -> Path:
    """In a file of its own, so that a compiler cache can still serve all the others."""
    checksum = runpy.run_path("fastconv/_core/checksum.py")["source_checksum"]("src")
    source = folder / "checksum.cpp"
    source.write_text(f'extern "C" {{ unsigned long fastconv_source_checksum = {checksum}ul; }}\n')
    return source


setup(
    ext_modules=[Extension("fastconv._fastconv", ["src/_fastconv.pyx"], py_limited_api=STABLE_ABI)],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
