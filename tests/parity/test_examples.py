"""The walk-throughs, by running the commands in their READMEs."""

import contextlib
import json
import os
import re
import shlex
import shutil
import string
import subprocess
import sys
from pathlib import Path

from cpu_tbe_server.service.settings import Settings
from tests.quant.commands import run
from tests.serving import serving

ROOT = Path(__file__).parents[2]
README_URL = f"http://{Settings.host}:{Settings.port}"


def walk_through(name, folder, **variables):
    """What each command printed. The server takes a free port, which stands in for the README's."""
    shutil.copytree(ROOT / "examples" / name, folder, ignore=shutil.ignore_patterns("out"))
    script = "".join(re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL))
    env, printed, server = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}, [], None
    with contextlib.chdir(folder), contextlib.ExitStack() as cleanup:
        for line in script.splitlines():
            program, *words = (string.Template(word).substitute(variables) for word in shlex.split(line))
            words = [word.replace(README_URL, server.url) if server else word for word in words]
            if program == "python":
                result = subprocess.run([sys.executable, *words], capture_output=True, encoding="utf-8", env=env)
                assert result.returncode == 0, result.stderr
                printed.append(result.stdout)
            elif program == "curl":
                url, _, body = words
                printed.append(server.http.post(url, content=Path(body.removeprefix("@")).read_bytes()).text)
            elif words[0] == "serve":
                server = cleanup.enter_context(serving(*words[1:]))
            else:
                printed.append(run(*words))
    assert README_URL in script
    return printed


def test_criteo(data, tmp_path):
    _, converted, report, followed = walk_through("criteo", tmp_path / "criteo", DATA=data / "criteo_10k.tsv")
    assert "verified 1,000 scores" in converted
    assert float(re.search(r"AUC +(\S+)", report)[1]) > 0.6
    rounds = re.findall(r"revision (\d+): .* (\S+) -> (\S+)", followed)
    assert [revision for revision, _, _ in rounds] == ["1", "2", "3", "4"]
    assert all(float(fresh) < min(0.005, float(stale) / 10) for _, stale, fresh in rounds)


def test_din(data, tmp_path):
    files = {"MOVIES": data / "movielens_movies.csv", "RATINGS": data / "movielens_ratings.csv"}
    _, converted, inspected, _, reply = walk_through("din", tmp_path / "din", **files)
    assert "verified 10,083 scores" in converted and "native" in inspected
    assert len((tmp_path / "din/out/scores.csv").read_text().splitlines()) == 1 + 10_083
    return_of_the_jedi, titanic = json.loads(reply)["predictions"]
    assert 1 > return_of_the_jedi > titanic > 0


def test_movielens(data, tmp_path):
    files = {"MOVIES": data / "movielens_movies.csv", "RATINGS": data / "movielens_ratings.csv"}
    _, converted, indexed, recommended, _ = walk_through("movielens", folder := tmp_path / "movielens", **files)
    assert "verified 610 scores" in converted
    assert "9,742 vectors of dim 32" in indexed
    assert len((folder / "out/best.csv").read_text().splitlines()) == 1 + 610 * 10
    heading, *films = recommended.splitlines()
    assert "rated 2,698 films; the best of the other 7,044" in heading
    scores = [float(line.split()[0]) for line in films]
    assert len(scores) == 10 and scores == sorted(scores, reverse=True) and scores[0] > scores[-1] > 0
    with contextlib.chdir(folder):
        proof = ["--verify", "out/check.csv", "--expect", "out/check.csv", "--tolerance", "1e-5"]
        assert "verified" in run(
            "convert", "out/model.pt", "fp32", "--config", "model.toml", "--format", "fp32", *proof
        )
