"""`cpu-tbe warm`, and the helpers that compile beside a command."""

import os
import re
import subprocess
import sys

import pytest

from cpu_tbe.cli import demo
from cpu_tbe.cli.app import COMPILED_AHEAD
from cpu_tbe.cli.warm import modules_with_loops
from cpu_tbe.system.cgroups import usable_cpus
from tests.quant.commands import refusal, run
from tests.serving import serving

# Names each piece of machine code that the command asks for.
TRACED = """
import sys
from cpu_tbe.codegen.cache import CodeCache
from cpu_tbe.cli import main
get = CodeCache.get
CodeCache.get = lambda cache, key: print(key, file=sys.stderr) or get(cache, key)
main()
"""


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def code_in(log):
    return set(re.findall(r"cpu_tbe_[0-9a-f]{32}", log))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    demo._write_inputs(folder := tmp_path_factory.mktemp("warm"))
    run("convert", folder / "monday.safetensors", folder / "ctr/1", "--config", folder / "model.toml")
    return folder


@pytest.mark.slow
def test_after_it_serve_and_score_need_nothing_more(folder):
    warmed = python("-c", TRACED, "warm", folder / "ctr", "--context", "user, history,age")
    assert "MB of code" in warmed.stdout, warmed.stderr
    scored = python("-c", TRACED, "score", folder / "ctr", folder / "visits.csv", "-", "--emit", "both")
    with serving(folder / "ctr", command=(sys.executable, "-c", TRACED)) as server:
        context = {"user": "ada", "history": [3, 41], "age": 36}
        for verb, body in (
            ("predict", {"instances": [{"item": 7, "visits": 1}] * 20, "context": context}),
            ("predict", {"instances": [{"item": 7, "visits": 1} | context]}),
            ("lookup", {"instances": [{"item": 7}]}),
            ("update", {"tables": {"t_cat_1": {"ids": [7], "rows": [[1] * 8]}}}),
        ):
            assert server.http.post(f"/v1/models/ctr:{verb}", json=body).status_code == 200
    for log in (scored.stderr, server.log()):
        assert code_in(log) and code_in(log) <= code_in(warmed.stderr) and "Compiling" not in log


def test_an_unknown_column_is_refused(folder):
    assert "'usr'" in refusal("warm", folder / "ctr", "--context", "usr")


def test_helpers_are_given_modules_that_have_loops():
    assert {module for modules in COMPILED_AHEAD.values() for module in modules} <= set(modules_with_loops())


@pytest.mark.slow
def test_a_command_says_when_it_compiles(folder, tmp_path):
    def convert(name):
        arguments = "convert", folder / "monday.safetensors", tmp_path / name, "--config", folder / "model.toml"
        return python("-m", "cpu_tbe", *arguments, NUMBA_CACHE_DIR=str(tmp_path)).stderr

    assert (convert("first").count("Compiling"), convert("second").count("Compiling")) == (1, 0)


HELPED = """
from cpu_tbe.codegen import ahead
from cpu_tbe.codegen.jit import warm_modules
with ahead.compiling_ahead(["cpu_tbe.formats.bf16", "cpu_tbe.formats.fp8"]):
    warm_modules(["cpu_tbe.formats.fp8"])
    print([helper.wait() for helper in ahead._helpers])
"""


@pytest.mark.slow
def test_helpers_fill_the_cache_on_the_spare_cores(tmp_path):
    helpers = min(usable_cpus() - 1, 2)
    assert python("-c", HELPED, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() == str([0] * helpers)
    assert len(list(tmp_path.glob("cpu-tbe/*.code"))) == 1 + bool(helpers)
