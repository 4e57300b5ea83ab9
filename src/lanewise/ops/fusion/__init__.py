"""How `fuse` works.

The user's function runs on a `Tracer` for each array, and on stand-ins for its other objects. Each
operation on a tracer is recorded as a call of an operator, and each number that meets a tracer
becomes a word that the kernels read at run time. So a trace holds no value, and the next run finds
the same trace and the same compiled code.

    tracer     the stand-in for an array
    storage    its memory, which writes change and views share
    functions  NumPy's functions, as calls on tracers
    trace      the recorded calls, and the arrays and words of one run
    promotion  NumPy's rules of types, asked of NumPy
    dialects   what other libraries' arrays mean by NumPy's names
    recording  one run of the function, and the operator that it gives
    scope      the stand-ins for all else that it reads, and the guards that spare it a run
    function   what users call

`parameters` serves the commands, which have the function but no call of it.
"""
