"""A server seldom collects cycles, so whatever it does again and again must leave none."""

import gc

import numpy as np

import cpu_tbe
from tests.graph.graphs import of_numbers


def test_loading_scoring_and_new_weights_leave_no_cycles(tmp_path):
    nodes = [("Exp", "w", "grown"), ("MatMul", "x grown", "sums"), ("Tanh", "sums", "t"), ("Mul", "t sums", "y")]
    of_numbers(4, nodes, {"w": np.zeros((4, 3), "f4")}).save(tmp_path / "1")

    def use():
        model = cpu_tbe.Model.load(tmp_path / "1", threads=1)
        for rows in (1, 40):
            model.predict({"x": np.ones((rows, 4))})
            model.update(head={"w": np.ones((4, 3))})

    use()  # compiling makes some, once
    gc.collect()
    gc.disable()
    try:
        use()
        assert gc.collect() == 0
    finally:
        gc.enable()
