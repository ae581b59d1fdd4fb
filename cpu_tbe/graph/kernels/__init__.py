"""A kernel for each kind of step, with the table of addresses that drives it.

Samples run in blocks, one in each vector lane: an element is then a cache line, and no kernel needs a shuffle or a
tail. What all samples share is kept as single floats. A lone sample runs on single floats too, with its vectors across
elements. Both ways do the same arithmetic in the same order, so a result's bits do not depend on its batch.
"""
