"""Splitting a loss into sub-batches, by reading its traced program.

A value of the program is whole, or is cut into one piece for each sub-batch. An operation that
crosses rows is a crossing: each sub-batch gives it a partial result, and a later pass over the
sub-batches reads their total. `plan` decides all that from shapes, and `passes` carries it out.
"""
