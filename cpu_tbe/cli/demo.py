"""`cpu-tbe demo`: the whole job on a small synthetic model, through the commands that a user would type."""

import json
import shlex
import tempfile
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


class DemoFailed(Error):
    code = "demo_failed"


def _show(text: str) -> None:
    print("".join(f"     {line.rstrip()}\n" for line in text.splitlines()), end="", flush=True)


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
    """Runs each step in the folder, and shows how to do the same by hand."""
    from cpu_tbe.bench.lab import COMMAND, Lab, output_of
    from cpu_tbe.bench.serve_load import HOST, Request

    def run(arguments: str) -> str:
        print(f"   $ cpu-tbe {arguments}", flush=True)
        return output_of([*COMMAND, *arguments.split()], cwd=folder)

    def post(verb: str, content: object) -> Any:
        body, path = json.dumps(content), f"/v1/models/ctr:{verb}"
        print(f"   $ curl localhost:8000{path} -d {shlex.quote(body)}", flush=True)
        if (reply := Request(path, body.encode()).send(port)).is_error:
            raise DemoFailed(f":{verb} failed: {reply.text}")
        _show(reply.text)
        return reply.json()

    def predict() -> float:
        return float(post("predict", {"instances": [_INSTANCE]})["predictions"][0])

    print("A small DLRM with synthetic, untrained weights: its scores mean nothing, but every step is real.")
    print("The first run on a machine compiles the kernels, which can take half a minute.", flush=True)
    dim = _write_inputs(folder)
    print("\n1. Quantize a TorchRec checkpoint")
    _show(run("convert monday.safetensors ctr/1 --format int8 --config model.toml"))
    print("\n2. Serve it\n   $ cpu-tbe serve ctr", flush=True)
    with Lab() as lab:
        port = lab.serve(Path("ctr"), cwd=folder).port
        _show(f"ready at http://{HOST}:{port}, a free port; by hand it is 8000")
        print("\n3. Predict")
        first = predict()
        print("\n4. Overwrite item 7's row in place")
        post("update", {"tables": {"t_cat_1": {"ids": [7], "rows": [[1] * dim]}}})
        updated = predict()
        _show(f"the score went from {first:.6f} to {updated:.6f}")
        print("\n5. Swap in new weights, with no downtime")
        run("convert tuesday.safetensors ctr/2 --format int8 --config model.toml")
        post("refresh", {})
        _show(f"the score went from {updated:.6f} to {predict():.6f}")
    print("\n6. Score a file; its first row is the request above")
    run("score ctr/2 visits.csv scores.csv --keep user")
    _show((folder / "scores.csv").read_text())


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
