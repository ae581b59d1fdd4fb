"""Dense computation: a graph of operations, traced for one sample, rewritten, and compiled to one native call."""
