"""`cpu-tbe inspect --plan`."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.model.test_sequences import attention_model
from tests.quant.commands import refusal, run

SAMPLES = Path(__file__).parents[1] / "released" / "version_1"


def scopes(plan):
    return {line.partition(" = ")[2].split(" %")[0]: line.split()[1] for line in plan.splitlines() if " = " in line}


def test_it_shows_what_a_context_shares_and_what_an_output_needs(tmp_path):
    attention_model(length=None, outputs=["score", "candidate"]).save(tmp_path / "1")
    assert "kernels: 0 once for the request" in run("inspect", tmp_path / "1", "--plan")
    shared = run("inspect", tmp_path / "1", "--plan", "--context", "history")
    assert "context float32[steps, 4] = rows of 't'" in shared and "row     float32[4] = rows of 't'" in shared
    assert "kernels: 1 once for the request" in shared
    alone = run("inspect", tmp_path / "1", "--plan", "--output", "candidate")
    assert "history" not in alone and alone.endswith("kernels: 0 once for the request, 1 for each row\n")


def test_a_layer_is_one_kernel_with_its_activation_and_no_row_is_read(tmp_path):
    folder = shutil.copytree(SAMPLES / "two_tower", tmp_path / "1")
    stored = bytearray((folder / "weights.safetensors").read_bytes())
    stored[8 + int.from_bytes(stored[:8], "little")] ^= 1  # the table comes first
    (folder / "weights.safetensors").write_bytes(stored)
    assert "is damaged" in refusal("inspect", folder)
    assert scopes(run("inspect", folder, "--plan", "--context", "user, price"))["product with relu"] == "context"
    assert scopes(run("inspect", folder, "--plan", "--context", "user"))["product with relu"] == "row"


def test_it_says_what_falls_back_and_why_without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    plan = run("inspect", SAMPLES / "onnx", "--plan")
    assert "onnxruntime computes logit for each row: the config names an ONNX file as the head" in plan
    assert "engine: onnxruntime" in run("inspect", SAMPLES / "onnx")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("two_tower", ["--plan", "--context", "usr"], "did you mean 'user'"),
        ("two_tower", ["--plan", "--output", "items"], "did you mean 'item'"),
        ("two_tower", ["--context", "user"], "add --plan"),
        ("two_tower", ["--plan", "--json"], "cannot go with --json"),
        ("tables", ["--plan"], "has no head"),
    ],
)
def test_refusals(name, flags, message):
    assert message in refusal("inspect", SAMPLES / name, *flags)
