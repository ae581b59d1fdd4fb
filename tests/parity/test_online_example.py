"""The walk-through of online learning, by running the commands in its README."""

import re

import pytest

from tests.parity.test_examples import walk_through


def learn_online(ratings, folder):
    _, trained = walk_through("online", folder, RATINGS=ratings)
    periods = re.findall(r"revision (\d+): .* (\S+) -> (\S+)", trained)
    assert [int(revision) for revision, _, _ in periods] == list(range(2, 12))
    assert all(float(after) < min(0.02, float(before) / 10) for _, before, after in periods)
    return trained


def test_online_learning_on_synthetic_ratings(tmp_path):
    lines = [f"{at // 20 + at % 7},{10**12 + at * 31 % (at // 4 + 1)},{1 + at % 5},{at}" for at in range(600)]
    (ratings := tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *lines[::-1]]))
    assert "36 users" in learn_online(ratings, tmp_path / "online")


@pytest.mark.slow
def test_online_learning_on_movielens(data, tmp_path):
    assert "610 users, 9,724 films" in learn_online(data / "movielens_ratings.csv", tmp_path / "online")
