"""A CUDA kernel's optimised IR, rewritten to run one thread on this CPU."""

import re

from lanewise.kernels.launch import ENTRY
from lanewise.lang import Module
from lanewise.runtime.selection import best_cpu_target

_ACCESS = re.compile(
    r"^.*\b(load|store) (<\d+ x \w+>|\w+).*, (ptr addrspace\(([13])\) %[\w.]+), align (\d+).*$",
    re.M,
)
_INSTRUCTION = re.compile(
    r"^(declare .*?(<.*>|\w+) @llvm\.(?:nvvm\.(?!read|barrier)|(?=m..imum\.(?!f64)))"
    r"([\w.]+)\((.*)\).*)$",
    re.M,
)
_NARROW = ("i16", "half", "bfloat")
_SUPPORT = """
declare void @fake_barrier()
declare void @fake_access(i64, i32, i32, i32, i32)
"""


def retargeted(ir):
    """Loaded code whose "thread" runs one thread, and how many arguments the kernel has."""
    header = re.search(rf"^define .*@{ENTRY}\((.*)\)[^()]*{{$", ir, re.M)
    types = [re.match(r"i64|ptr addrspace\(1\)", each)[0] for each in _parameters(header[1])]
    ir = ir.replace(header[0], f"define void @{ENTRY}(i32 %ctaid, i32 %tid, {header[1]}) {{")
    ir = re.sub(r"^target .*$", "", ir, flags=re.M)
    ir = re.sub(r"(?:tail )?call .*@llvm.nvvm.read.ptx.sreg.(\w+).x\(\).*", r"add i32 %\1, 0", ir)
    ir = re.sub(r"(?:tail )?call void @llvm.nvvm.barrier.*", "call void @fake_barrier()", ir)
    ir = _ACCESS.sub(_noted, ir)
    ir = _with_simulated_instructions(ir)
    loads = "".join(
        f"%s{n} = getelementptr ptr, ptr %all, i64 {n}\n%p{n} = load ptr, ptr %s{n}\n"
        f"%v{n} = load {type}, ptr %p{n}\n"
        for n, type in enumerate(types)
    )
    values = "".join(f", {type} %v{n}" for n, type in enumerate(types))
    thread = (
        f"define void @thread(i32 %group, i32 %thread, ptr %all) {{\n{loads}"
        f"call void @{ENTRY}(i32 %group, i32 %thread{values})\nret void\n}}"
    )
    host = best_cpu_target()
    module = Module(host, passes="cleanup")
    module.definitions["all"] = ir + _SUPPORT + thread
    return host.load(module, "thread"), len(types)


def _noted(access):
    """The access, after a call that tells the simulator of it. Its place in the text names it."""
    operation, type, pointer, space, alignment = access.groups()
    count, element = _lanes(type)
    bits = {"half": 16, "bfloat": 16, "float": 32, "double": 64}.get(element) or int(element[1:])
    site, size = access.start(), count * bits // 8
    kind = 2 if space == "3" else int(operation == "store")
    facts = f"i64 %at{site}, i32 {size}, i32 {alignment}, i32 {site}, i32 {kind}"
    return f"%at{site} = ptrtoint {pointer} to i64\ncall void @fake_access({facts})\n{access[0]}"


def _with_simulated_instructions(ir):
    """Each of a GPU's own instructions becomes the function of its name in fake_gpu.c."""
    for type in set(re.findall(r"fmul (<\d+ x (?:half|bfloat)>|half|bfloat) ", ir)):
        count, element = _lanes(type)
        name = f"@llvm.nvvm.mul.v{count}{'f16' if element == 'half' else 'bf16'}"
        ir = re.sub(
            rf"fmul {type} (%[\w.]+), (.*)", rf"call {type} {name}({type} \1, {type} \2)", ir
        )
        ir += f"\ndeclare {type} {name}({type}, {type})\n"
    functions = {}
    for declaration, result, name, parameters in _INSTRUCTION.findall(ir):
        types = [re.match(r"<.*>|\w+", each)[0] for each in parameters.split(", ")]
        # Arithmetic works on each lane alike, and LLVM may have joined several pairs.
        function = "ptx_" + re.sub(r"\.v\d+", ".", name).replace(".", "_")
        functions[function] = f"declare i32 @{function}({', '.join(['i32'] * len(types))})"
        ir = ir.replace(declaration, _wrapper(f"as.{name}", function, types, result))
        ir = re.sub(rf"@llvm\.(nvvm\.)?{re.escape(name)}\(", f"@as.{name}(", ir)
    # The CPU would round a bfloat that is only moved, so it is moved as a half.
    assert not re.search(r"= f(add|sub|div|cmp|pext|ptrunc) .*bfloat|@llvm.*bf16", ir)
    return "\n".join([ir.replace("bfloat", "half").replace("0xR", "0xH"), *functions.values()])


def _wrapper(name, function, types, result):
    """It calls `function`, which takes and gives the bits of 32-bit registers."""
    parameters = ", ".join(f"{type} %a{n}" for n, type in enumerate(types))
    lines, joined = [f"define internal {result} @{name}({parameters}) {{"], "poison"
    if types[0] != result or not result.startswith("<"):
        lines += [_moved(f"%a{n}", type, f"%r{n}", "i32") for n, type in enumerate(types)]
        registers = ", ".join(f"i32 %r{n}" for n in range(len(types)))
        lines += [f"%r = call i32 @{function}({registers})", _moved("%r", "i32", "%d", result)]
        return "\n".join([*lines, f"ret {result} %d }}"])
    count, element = _lanes(result)
    for n in range(count):
        lines += [f"%a{k}.{n} = extractelement {result} %a{k}, i32 {n}" for k in range(2)]
        lines.append(f"%d{n} = call {element} @{name}.1({element} %a0.{n}, {element} %a1.{n})")
        lines.append(f"%j{n} = insertelement {result} {joined}, {element} %d{n}, i32 {n}")
        joined = f"%j{n}"
    one_lane = _wrapper(f"{name}.1", function, [element] * 2, element)
    return "\n".join([*lines, f"ret {result} {joined} }}", one_lane])


def _lanes(type):
    count, element = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", type).groups()
    return int(count or 1), element


def _moved(value, source, name, result):
    """Lines that give `name` the bits of `value`. A 16-bit type is the low half of a register."""
    if source in _NARROW:
        return f"{name}.h = bitcast {source} {value} to i16\n{name} = zext i16 {name}.h to i32"
    if result in _NARROW:
        return f"{name}.h = trunc i32 {value} to i16\n{name} = bitcast i16 {name}.h to {result}"
    return f"{name} = bitcast {source} {value} to {result}"


def _parameters(text):
    return re.split(r", (?=i64|ptr)", text)
