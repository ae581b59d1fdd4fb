"""`cpu-tbe demo`: the whole job on a small synthetic model, through the commands that a user would type."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from cpu_tbe.cli.app import app
from cpu_tbe.errors import Error, InvalidInput

_CONFIG = """\
[dense]
columns = ["age", "visits"]
missing = 0
log_shift = 1

[features]
user = { table = "t_cat_0", ids = "hash" }
item = { table = "t_cat_1" }
history = { table = "t_cat_2", pooling = "mean", separator = "|" }
"""
_VISITS = "user,item,history,age,visits\nada,7,3|41|5,36,12\nbob,7,,52,\ncleo,120,7|9,24,3\n"
_INSTANCE = {"user": "ada", "item": 7, "history": [3, 41, 5], "age": 36, "visits": 12}
_COMMAND = [sys.executable, "-m", "cpu_tbe"]


class DemoFailed(Error):
    code = "demo_failed"


class _Session:
    """Runs each step in one folder, and shows how to do the same by hand."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._url, self._steps = folder, "", 0
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("CPU_TBE_")}

    def step(self, title: str) -> None:
        self._steps += 1
        print(f"\n{self._steps}. {title}", flush=True)

    def run(self, arguments: str, quiet: bool = False) -> None:
        print(f"   $ cpu-tbe {arguments}", flush=True)
        done = subprocess.run(
            [*_COMMAND, *arguments.split()], cwd=self._folder, env=self._environment, capture_output=True, text=True
        )
        if done.returncode:
            raise DemoFailed(f"`cpu-tbe {arguments}` failed:\n{done.stderr}")
        if not quiet:
            self.print_output(done.stdout)

    def print_output(self, text: str) -> None:
        print("".join(f"     {line.rstrip()}\n" for line in text.splitlines()), end="", flush=True)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        print("   $ cpu-tbe serve ctr", flush=True)
        command = [*_COMMAND, "serve", "ctr", "--port", "0", "--log-format", "json"]
        options: dict[str, Any] = {"cwd": self._folder, "env": self._environment, "text": True}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as server:
            try:
                log = ""
                for line in server.stdout or ():
                    if ready := re.search(r'"message": "ready".*"url": "([^"]+)"', line):
                        break
                    log += line
                else:
                    raise DemoFailed(f"the server did not start:\n{log}")
                self._url = ready[1]
                self.print_output(f"ready at {self._url}, a free port; by hand it is 8000")
                yield
            finally:
                server.terminate()

    def post(self, verb: str, content: object) -> dict[str, Any]:
        import httpx

        body, path = json.dumps(content), f"/v1/models/ctr:{verb}"
        print(f"   $ curl localhost:8000{path} -d {shlex.quote(body)}", flush=True)
        reply = httpx.post(self._url + path, content=body, timeout=120, trust_env=False)
        if reply.is_error:
            raise DemoFailed(f":{verb} failed: {reply.text}")
        self.print_output(reply.text)
        return dict(reply.json())

    def predict(self) -> float:
        return float(self.post("predict", {"instances": [_INSTANCE]})["predictions"][0])


def _write_inputs(folder: Path) -> int:
    """Two checkpoints with random weights, their config and a file to score. Returns the tables' dim."""
    from safetensors.numpy import save_file

    from cpu_tbe.bench.dlrm import Shape, random_state

    shape = Shape("demo", rows=1000, bottom=(16, 8), top=(16, 1), sparse=3, dense=2)
    for seed, name in enumerate(("monday", "tuesday")):
        save_file(random_state(shape, seed), folder / f"{name}.safetensors")
    (folder / "model.toml").write_text(_CONFIG)
    (folder / "visits.csv").write_text(_VISITS)
    return shape.dim


def _walk_through(folder: Path) -> None:
    session = _Session(folder)
    print("A small DLRM with synthetic, untrained weights: its scores mean nothing, but every step is real.")
    print("The first run on a machine compiles the kernels, which can take half a minute.", flush=True)
    dim = _write_inputs(folder)
    session.step("Quantize a TorchRec checkpoint")
    session.run("convert monday.safetensors ctr/1 --format int8 --config model.toml")
    session.step("Serve it")
    with session.serving():
        session.step("Predict")
        first = session.predict()
        session.step("Overwrite item 7's row in place")
        session.post("update", {"tables": {"t_cat_1": {"ids": [7], "rows": [[1] * dim]}}})
        updated = session.predict()
        session.print_output(f"the score went from {first:.6f} to {updated:.6f}")
        session.step("Swap in new weights, with no downtime")
        session.run("convert tuesday.safetensors ctr/2 --format int8 --config model.toml", quiet=True)
        session.post("refresh", {})
        session.print_output(f"the score went from {updated:.6f} to {session.predict():.6f}")
    session.step("Score a file; its first row is the request above")
    session.run("score ctr/2 visits.csv scores.csv --keep user", quiet=True)
    session.print_output((folder / "scores.csv").read_text())


@app.command()
def demo(
    folder: Annotated[Path | None, typer.Argument(help="A new folder in which to keep the demo's files.")] = None,
) -> None:
    """Convert, serve, update, refresh and score a small synthetic model. Nothing is downloaded."""
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            _walk_through(Path(scratch))
        print("\nTo keep the files and try these commands yourself: cpu-tbe demo FOLDER")
        return
    if folder.exists() and any(folder.iterdir()):
        raise InvalidInput(f"{folder} is not empty; give the demo a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    _walk_through(folder)
    print(f"\nTo repeat the commands by hand: cd {shlex.quote(str(folder))} && rm -r ctr scores.csv")
