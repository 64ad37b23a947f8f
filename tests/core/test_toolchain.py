"""What the build makes of each compiler's answers. A script plays the compiler."""

import importlib.util
import shlex
import sys
import sysconfig
from pathlib import Path

import pytest

spec = importlib.util.spec_from_file_location("toolchain", Path(__file__).parents[2] / "tools/toolchain.py")
toolchain = sys.modules["toolchain"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(toolchain)

COMPILER = """
import sys
print(*(f"#define {macro}" for macro in sys.argv[1].split(",")), sep="\\n")
print("#define FC_INSTRUCTION_SETS", '"baseline"' if "arm64" in sys.argv else '"avx512 avx2 baseline"')
"""
ALL_THREE = ["avx512", "avx2", "baseline"]
CLANG = "__GNUC__ 4,__clang__ 1,__clang_major__ "


@pytest.fixture
def targets(tmp_path, monkeypatch):
    def targets(macros, **environment):
        (tmp_path / "compiler.py").write_text(COMPILER)
        monkeypatch.setenv("CXX", shlex.join([sys.executable, str(tmp_path / "compiler.py"), macros]))
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return toolchain.find_targets()

    for name in ("ARCHFLAGS", "CPPFLAGS", "CXXFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "11.0")
    monkeypatch.setitem(sysconfig.get_config_vars(), "CFLAGS", "-O3 -arch arm64 -arch x86_64")  # python.org's
    return targets


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {"arm64": ["baseline"], "x86_64": ALL_THREE}),
        ({"ARCHFLAGS": "-arch arm64"}, {"arm64": ["baseline"]}),
        ({"ARCHFLAGS": " "}, {"": ALL_THREE}),
    ],
)
def test_each_part_of_a_mac_build_gets_its_own_instruction_sets(targets, environment, expected):
    found = targets(f"{CLANG}17,__APPLE__ 1", CXXFLAGS="-arch arm64 -arch x86_64 -g", **environment)
    assert {target.architecture: target.instruction_sets for target in found} == expected
    for target in found:
        assert target.compile_command().count("-arch") == bool(target.architecture)
        assert "-g" in target.compile_command()


def test_only_the_compiler_decides_what_is_built(targets):
    [target] = targets("__GNUC__ 11", ARCHFLAGS="-arch arm64", _PYTHON_HOST_PLATFORM="macosx-10.9-universal2")
    assert target.instruction_sets == ALL_THREE and "-arch" not in target.compile_command()


@pytest.mark.parametrize(
    ("macros", "cause"),
    [
        ("__GNUC__ 10", "is GCC 10. fastconv needs"),
        (f"{CLANG}13", "is Clang 13. fastconv needs"),
        ("_MSC_VER 1944", "not GCC or Clang"),
        ("__GNUC__ 14,_WIN32 1", "install Clang"),
    ],
)
def test_a_compiler_that_cannot_serve_gets_one_line(targets, macros, cause):
    with pytest.raises(toolchain.ToolchainError, match=cause) as refusal:
        targets(macros)
    assert "\n" not in str(refusal.value)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(toolchain.ToolchainError, match=r"`no-such-compiler` was not found.*Clang 14"):
        toolchain.find_targets()
