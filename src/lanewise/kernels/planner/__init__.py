"""The planner: it alone decides what fuses. docs/architecture.md follows a function through it.

graph     the calls that a fused function makes
joining   from calls to steps: elementwise work is joined into as few kernels as pays
tiling    from steps to passes: several kernels run on one tile while it is in the cache
groups    a pass on a device, where a group of threads holds each tile
pipeline  the description of all the steps, and the launches of its passes
"""
