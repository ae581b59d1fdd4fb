"""Vector code for the operations. Each kernel takes its sizes and strides as it runs, so all models share a few.

A row runs either alone, with vectors along one of its own axes, or in a **block** of up to 16 rows for each group,
with one row in each lane. Both sum in the same order, so a result does not depend on its batch.
"""
