"""`--strict-skips`, which CI relies on."""

import subprocess
import sys
from pathlib import Path


def test_only_unexpected_skips_fail_the_run(tmp_path):
    def run(*names):
        files = [tmp_path / f"test_{name}.py" for name in names]
        command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--strict-skips", *files]
        return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    (tmp_path / "test_cpu.py").write_text("import pytest\ndef test(): pytest.skip('this CPU has no avx512vl')")
    (tmp_path / "test_program.py").write_text("import pytest\ndef test(): pytest.skip('needs wrk')")
    (tmp_path / "test_module.py").write_text("import pytest\npytest.skip('no broker', allow_module_level=True)")
    assert run("cpu").returncode == 0
    failed = run("cpu", "program", "module")
    assert (failed.returncode, failed.stdout.count("UNEXPECTED SKIP")) == (1, 2)
