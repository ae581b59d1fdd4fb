import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_demo_does_the_whole_job_beside_a_users_own_modules(tmp_path):
    for name in ("server", "quant"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    root = Path(__file__).parents[2]
    paths = [tmp_path, root, root / "server", root / "quant"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-m", "cpu_tbe", "demo", "kept"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "synthetic" in done.stdout
    replies = [json.loads(line) for line in re.findall(r'^ +(\{.*"predictions".*)', done.stdout, re.MULTILINE)]
    assert [(reply["snapshot"], reply["revision"]) for reply in replies] == [(1, 0), (1, 1), (2, 2)]
    assert len({reply["predictions"][0] for reply in replies}) == 3
    first, *others = csv.DictReader((tmp_path / "kept/scores.csv").read_text().splitlines())
    assert (float(first["score"]), len(others)) == (pytest.approx(replies[-1]["predictions"][0], abs=1e-7), 2)

    again = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (again.returncode, again.stderr) == (1, "error: kept is not empty; give the demo a new folder\n")
