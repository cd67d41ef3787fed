"""The compile cache, as separate processes meet it. Each test has its own copy of the kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tileknn.pipeline.kernels

CALLEE = """
from tileknn.pipeline.kernels.codegen.compiler import kernel

@kernel
def factor():
    return 2
"""
CALLER = """
from tileknn.pipeline.callee import factor
from tileknn.pipeline.kernels.codegen.compiler import kernel

@kernel
def scaled(x):
    return factor() * x
"""
# Prints the results for two signatures, and how many of them had to be compiled.
PROGRAM = """
from tileknn.pipeline.caller import scaled
print(scaled(3), scaled(0.25), sum(scaled.stats.cache_misses.values()))
"""


class Install:
    def __init__(self, root):
        self.root, self.pipeline = root, root / "tileknn" / "pipeline"
        source = Path(tileknn.pipeline.kernels.__file__).parent
        shutil.copytree(source, self.pipeline / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
        for package in (self.pipeline, self.pipeline.parent):
            (package / "__init__.py").touch()
        (self.pipeline / "callee.py").write_text(CALLEE)
        (self.pipeline / "caller.py").write_text(CALLER)

    def start(self, program=PROGRAM, **variables):
        kept = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "HOME")}
        variables = (
            kept | {"XDG_CACHE_HOME": str(self.root / "user"), "PYTHONDONTWRITEBYTECODE": "1"} | variables
        )
        command = [sys.executable, "-W", "error", "-c", program]
        return subprocess.Popen(command, cwd=self.root, env=variables, stdout=subprocess.PIPE, text=True)

    def run(self, program=PROGRAM, **variables):
        return self.start(program, **variables).communicate()[0].strip()

    def entries(self):
        return sorted((self.pipeline / "kernels" / "__pycache__" / "compiled").iterdir())


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_a_cold_start_of_several_processes_leaves_a_cache_that_serves_the_next(install):
    for process in [install.start() for _ in range(3)]:
        assert process.communicate()[0].startswith("6 0.5")
    assert install.run() == "6 0.5 0"


def test_compiling_imports_scipy_only_for_a_function_that_needs_blas(install):
    program = f"""{PROGRAM}
import sys, numba, numpy
print("scipy.linalg" in sys.modules, numba.njit(lambda x: numpy.correlate(x, x))(numpy.ones(3)))
"""
    assert install.run(program).splitlines() == ["6 0.5 2", "False [3.]"]


def test_an_edit_to_a_called_file_or_another_cpu_compiles_again(install):
    assert install.run() == "6 0.5 2"
    entries = install.entries()
    (install.pipeline / "callee.py").write_text(CALLEE.replace("2", "4"))
    assert install.run() == "12 1.0 2"
    assert install.entries() == entries
    assert install.run(NUMBA_CPU_NAME="generic") == "12 1.0 2"


def test_an_edit_to_any_file_of_the_kernels_compiles_again(install):
    assert install.run() == "6 0.5 2"
    kernels = install.pipeline / "kernels"
    for folder in sorted({file.parent for file in kernels.rglob("*.py")}):
        with (folder / "__init__.py").open("a") as file:
            file.write("# Edited.\n")
        assert install.run() == "6 0.5 2"


NUMBA_CHANGES = {
    "a name is gone": "del numba.core.caching.NullCache",
    "loading differs": "numba.core.compiler.CompileResult._rebuild = lambda: None",
    "saving differs": "del numba.core.compiler.CompileResult._reduce",
}


@pytest.mark.parametrize("change", NUMBA_CHANGES)
def test_a_change_in_numbas_private_parts_costs_only_the_cache(install, change):
    if change == "loading differs":
        assert install.run() == "6 0.5 2"
    # Numba first loads the rest of itself, which a real change would have kept in step.
    changed = f"import numba; numba.njit(lambda: 0)(); {NUMBA_CHANGES[change]}\n"
    assert install.run(changed + PROGRAM) == "6 0.5 2"


def test_a_kill_in_mid_write_and_damaged_entries_cost_only_a_compilation(install):
    die = "import os, pathlib; pathlib.Path.replace = lambda *_: os._exit(9)\n"
    assert install.run(die + PROGRAM) == ""
    assert install.run() == "6 0.5 2"
    for number, entry in enumerate(install.entries()):
        content = entry.read_bytes()
        entry.write_bytes(content[: len(content) // 2] if number % 2 else content[:-9] + bytes(9))
    assert install.run() == "6 0.5 2"


def test_a_read_only_install_uses_the_users_cache_or_none(install):
    # Files where the folders should be: unlike permissions, they stop the superuser too.
    (install.pipeline / "kernels" / "__pycache__").touch()
    (install.root / "blocked").touch()
    assert install.run(XDG_CACHE_HOME=str(install.root / "blocked")) == "6 0.5 2"
    assert install.run() == "6 0.5 2"
    assert install.run() == "6 0.5 0"
