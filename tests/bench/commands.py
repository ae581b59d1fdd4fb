"""`cpu-tbe bench`, run in a new process."""

import json
import subprocess
import sys

SHAPE = ["--format", "int4", "--tables", "3", "--rows", "500", "--dim", "24", "--batch", "7", "--distribution", "zipf"]


def bench(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "cpu_tbe", "bench", *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


def quick(*arguments, peer=False):
    return json.loads(bench(*arguments, "--seconds", "0.001", "--json", "--peer" if peer else "--no-peer"))
