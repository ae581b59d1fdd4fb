"""Every released config key is still taken, and means the same."""

import pytest

import cpu_tbe
from tests.released.models import CASES, answers, convert
from tests.released.pins import assert_kept, pinned


def observe(name, folder):
    return answers(name, cpu_tbe.Model.load(convert(name, folder), threads=1))


@pytest.mark.parametrize("name", CASES)
def test_a_config_converts_to_the_same_model(name, tmp_path):
    assert_kept(pinned("configs")[name], observe(name, tmp_path))
