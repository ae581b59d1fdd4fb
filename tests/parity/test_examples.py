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

import numpy as np
import pandas as pd
import pytest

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
    _, evaluated, _, served = walk_through("movielens", folder := tmp_path / "movielens", **files)
    table = [[float(figure) for figure in re.findall(r"\d+\.\d+", line)] for line in evaluated.splitlines()[1:]]
    popular, their_retrieval, retrieval, their_ranking, ranking = table
    for ours, theirs in ((retrieval, their_retrieval), (ranking, their_ranking)):
        assert ours[:2] == pytest.approx(theirs, abs=0.006) and ours[2] > 97
    assert ranking[0] > 1.5 * popular[0]

    users = pd.read_csv(folder / "out/users.csv", dtype=str)
    best = pd.read_csv(folder / "out/best.csv", dtype=str).groupby("userId").item.agg(list)[users.userId]
    ours, theirs = np.array(best.tolist()), np.array(users.ranked.str.split("|").tolist())
    assert ours.shape == (610, 10) and (ours == theirs).mean() > 0.85  # int8 swaps some that nearly tie
    assert not any({*films} & {*history.split("|")} for films, history in zip(ours, users.history, strict=True))

    after, comedies, alike, added = (part.splitlines()[1:] for part in re.split(r"\n(?=[A-Z])", served))
    assert len(after) == len(alike) == 3 and [bool(re.search(r"\(201\d\)", film)) for film in comedies] == [True] * 3
    assert [film.split(maxsplit=1)[1] for film in added] == ["A New Film (2019)"]
