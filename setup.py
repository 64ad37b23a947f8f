"""Builds the extension: the runtime once, and every kernel once for each instruction set."""

import os
import runpy
import shlex
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction is spelled out because compilers differ in their default. Fast-math would change the
# floating-point state of the whole process, and -march=native would make the wheel unportable.
COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"]
# CFLAGS come before ours, so a checked build (see tools/) needs a variable that comes after them.
EXTRA_FLAGS = shlex.split(os.environ.get("FASTCONV_CXXFLAGS", ""))
# Packing neighbouring scalars into vectors only stalls the loads that follow; loops are still vectorised.
KERNEL_FLAGS = [
    "-fno-tree-slp-vectorize",
    "-fno-exceptions",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-wrapv",
]
INSTRUCTION_SETS = {"baseline": []}
if os.environ.get("ARCHFLAGS", sysconfig.get_platform()).endswith(("x86_64", "amd64")):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]


def files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("src").glob(pattern))


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        def compile_kernel(job: tuple[str, str]) -> str:
            source, isa = job
            [compiled] = self.compiler.compile(
                [source],
                output_dir=os.path.join(self.build_temp, isa),
                macros=[("FC_ISA", isa)],
                include_dirs=["src"],
                extra_postargs=[*ext.extra_compile_args, *KERNEL_FLAGS, *INSTRUCTION_SETS[isa]],
            )
            return compiled

        jobs = [(source, isa) for isa in INSTRUCTION_SETS for source in files("kernels/**/*.cpp")]
        with ThreadPoolExecutor(self.parallel or os.cpu_count()) as pool:
            ext.extra_objects = list(pool.map(compile_kernel, jobs))
        ext.extra_objects += self.compile_checksum()
        self.force = True  # setuptools does not know that the objects above may have changed
        super().build_extension(ext)

    def compile_checksum(self) -> list[str]:
        """In a file of its own, so that a compiler cache can still serve all the others."""
        checksum = runpy.run_path("fastconv/_core/checksum.py")["source_checksum"]("src")
        source = Path(self.build_temp, "checksum.c")
        source.write_text(f"unsigned long fastconv_source_checksum = {checksum}ul;\n")
        return self.compiler.compile([str(source)], output_dir=self.build_temp)


extension = Extension(
    "fastconv._fastconv",
    sources=["src/_fastconv.pyx", *files("runtime/*.cpp")],
    include_dirs=["src"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    language="c++",
    extra_compile_args=[*COMMON_FLAGS, *EXTRA_FLAGS],
    extra_link_args=["-pthread", *EXTRA_FLAGS],
)

modules = cythonize([extension], build_dir="build", language_level=3)
# Cython copies headers beside its output, and Clang's `#pragma once` takes a copy for another header.
for copy in Path("build/src").rglob("*.hpp"):
    copy.unlink()

setup(
    ext_modules=modules,
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
