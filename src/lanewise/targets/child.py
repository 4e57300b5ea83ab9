"""A script that runs one of LLVM's back ends, from optimised IR on standard input to its output.

Its arguments are "assembly" or "object", and the options of the target machine as JSON.
"""

import json
import sys

import llvmlite.binding as llvm

if __name__ == "__main__":
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    module = llvm.parse_assembly(sys.stdin.buffer.read().decode())
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        **json.loads(sys.argv[2])
    )
    as_text = sys.argv[1] == "assembly"
    code = machine.emit_assembly(module).encode() if as_text else machine.emit_object(module)
    sys.stdout.buffer.write(code)
