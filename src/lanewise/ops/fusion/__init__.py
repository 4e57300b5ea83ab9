"""How `fuse` works.

The user's function runs on a `Tracer` for each array, and on its other arguments as they are. Each
operation on a tracer is recorded as a call of an operator, and each number that meets a tracer
becomes a word that the kernels read at run time. So a trace holds no value, and the next run finds
the same trace and the same compiled code.

    tracer     the stand-in for an array
    trace      the recorded calls, and the arrays and words of one run
    promotion  NumPy's rules of types, asked of NumPy
    recording  one run of the function, and the operator that it gives
    captured   whether a run can be skipped, because nothing that it reads has changed
    function   what users call
    plans      `plan` of a fused function

`parameters` and `open_numbers` serve the commands, which have the function but no call of it.
`names` and `torch_node` make a call one node of a PyTorch graph.
"""
