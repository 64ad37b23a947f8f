"""The Python half of the fused layer. A call passes through these in order:

- `geometry` checks the arguments and works out the shapes.
- `planner` chooses an algorithm and its block sizes, by the estimates in `costs`.
- `plan` turns that choice into a call to the kernels.
- `layer` holds the filters, and adds what needs more than one such call.
"""
