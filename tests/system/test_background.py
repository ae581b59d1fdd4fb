import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cpu_tbe.system import background
from cpu_tbe.system.background import in_background, when_idle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="scheduling policies of threads are Linux's")


def beside_traffic(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(in_background, work).result()


def policy():
    return os.sched_getscheduler(0)


def test_only_the_steps_of_background_work_wait_for_an_idle_core():
    assert when_idle(policy) == os.SCHED_OTHER
    assert beside_traffic(lambda: (when_idle(policy), policy())) == (os.SCHED_IDLE, os.SCHED_OTHER)


def test_work_stops_waiting_for_an_idle_core_once_a_step_has_starved():
    def work():
        when_idle(time.sleep, background._STARVED_SECONDS * 1.2)
        return when_idle(policy)

    assert beside_traffic(work) == os.SCHED_OTHER


def test_a_step_that_fails_raises_in_its_caller():
    with pytest.raises(ZeroDivisionError):
        beside_traffic(lambda: when_idle(divmod, 1, 0))
