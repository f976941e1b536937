"""The integration loop, which drives a method and a controller until every lane has stopped.

A lane is one element of a `vmap`. All lanes share one loop, but each has its own time, step size
and status. Inside the loop, every array has one leading axis of lanes, of size 1 without `vmap`.
"""
