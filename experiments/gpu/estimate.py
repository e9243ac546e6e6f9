"""Estimates what a program that was compiled for an H100 would cost on one.

The kernels, loops, collectives and memory are the compiler's own. The seconds are a model, and no
measurement: a kernel takes the longer of its products and its traffic, plus a launch. Nothing
overlaps, and nothing stays in a cache. So compare programs with it, and promise no rate.
"""

import collections
import dataclasses
import math
import re

# Sustained rates a second: the FLOPs of products and of fused attention, and the bytes of the
# memory and of a link between devices.
PRODUCTS, ATTENTION, TRAFFIC, LINK = 700e12, 400e12, 2.8e12, 350e9
LAUNCH = 3e-6  # Seconds.


@dataclasses.dataclass
class Estimate:
    """For one device and one call. A loop counts by its trips, or once if those are unknown."""

    memory: float = 0
    seconds: float = 0
    flops: float = 0
    traffic: float = 0
    sent: float = 0
    kernels: int = 0
    fused_attention: int = 0
    open_loops: int = 0
    by_kernel: collections.Counter = dataclasses.field(
        default_factory=collections.Counter
    )  # Seconds.


Op = collections.namedtuple("Op", "name shapes kind operands text")
_LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*)")
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
    "partition-id",
}
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


def estimate(compiled):
    programs, entry = _parse(compiled.as_text())
    sizes = compiled.memory_analysis()
    total = Estimate(
        sizes.argument_size_in_bytes
        + sizes.output_size_in_bytes
        + sizes.temp_size_in_bytes
        - sizes.alias_size_in_bytes
    )
    _add(total, programs, entry, 1)
    return total


def _parse(text):
    programs, entry, ops = {}, None, {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(", line):
            ops = programs[head[2]] = {}
            entry = head[2] if head[1] else entry
        elif found := _LINE.match(line):
            shapes = re.findall(r"([a-z]\w*)\[([\d,]*)\]", found[2])
            shapes = [(kind, [int(n) for n in dims.split(",") if n]) for kind, dims in shapes]
            ops[found[1]] = Op(
                found[1],
                shapes,
                found[3],
                re.findall(r"%([\w.-]+)", found[4].split(")")[0]),
                found[4],
            )
    return programs, entry


def _bytes(op):
    return sum(
        math.prod(dims) * int((re.search(r"\d+", kind) or [8])[0]) / 8 for kind, dims in op.shapes
    )


def _called(op, word):
    return (re.search(rf"\b{word}=%([\w.-]+)", op.text) or [None, None])[1]


def _add(total, programs, name, times):
    ops = programs[name]
    for op in ops.values():
        if op.kind in _FREE or op.kind.endswith("-done"):
            continue
        if op.kind == "while":
            trips = re.search(r'known_trip_count":{"n":"(\d+)', op.text)
            total.open_loops += not trips
            _add(total, programs, _called(op, "body"), times * (int(trips[1]) if trips else 1))
        elif op.kind == "conditional":
            branches = re.findall(r"%([\w.-]+)", op.text.split(")", 1)[1])
            _add(
                total,
                programs,
                max(branches, key=lambda branch: len(programs.get(branch, ()))),
                times,
            )
        elif op.kind in ("call", "async-start"):
            _add(total, programs, _called(op, "to_apply") or _called(op, "calls"), times)
        elif op.kind.startswith(_COLLECTIVES):
            given = sum(_bytes(ops[operand]) for operand in op.operands)
            sent = max(given, _bytes(op) - given * op.kind.endswith("-start")) * (
                1 + op.kind.startswith("all-reduce")
            )
            total.sent += times * sent
            _count(total, op, times, sent / LINK)
        else:
            _add_kernel(total, programs, ops, op, times)


def _add_kernel(total, programs, ops, op, times):
    inner = programs.get(_called(op, "calls")) if op.kind.startswith("fusion") else None
    traffic = _fused_traffic(inner) if inner else _traffic(ops, op)
    products = (
        [_products(inner, part) for part in inner.values()] if inner else [_products(ops, op)]
    )
    total.traffic += times * traffic
    total.flops += times * sum(flops for flops, _ in products)
    total.fused_attention += times * ("__cudnn$fmha" in op.text)
    _count(total, op, times, max(traffic / TRAFFIC, sum(flops / rate for flops, rate in products)))


def _count(total, op, times, seconds):
    total.kernels += times
    total.seconds += times * (seconds + LAUNCH)
    source = (re.search(r'op_name="([^"]*)', op.text) or ["", op.name])[1]
    total.by_kernel[f"{op.kind} {op.shapes[:1]} {source[-90:]}"] += times * (seconds + LAUNCH)


def _traffic(ops, op):
    if op.kind in ("dynamic-slice", "slice", "gather"):
        return 2 * _bytes(op)
    if op.kind == "dynamic-update-slice":
        return 2 * _bytes(ops[op.operands[1]])
    return _bytes(op) + sum(_bytes(ops[operand]) for operand in op.operands)


def _fused_traffic(ops):
    """A fusion reads only the slices that it takes, and writes only what it updates in place."""
    users = collections.defaultdict(list)
    for op in ops.values():
        for operand in op.operands:
            users[operand].append(op)

    def read(op):
        def by(user):
            if user.operands[0] == op.name and user.kind in ("dynamic-slice", "slice", "gather"):
                return _bytes(user)
            if user.operands[0] == op.name and user.kind in ("dynamic-update-slice", "scatter"):
                return 0
            return read(user) if user.kind == "bitcast" and users[user.name] else _bytes(op)

        return min(_bytes(op), sum(map(by, users[op.name])))

    def written(op):
        if op.kind in ("tuple", "bitcast"):
            return sum(written(ops[operand]) for operand in op.operands)
        if op.kind in ("dynamic-update-slice", "scatter"):
            return _bytes(ops[op.operands[-1 if op.kind == "scatter" else 1]])
        return _bytes(op)

    return sum(read(op) for op in ops.values() if op.kind == "parameter") + written(
        list(ops.values())[-1]
    )


def _products(ops, op):
    """The FLOPs of one operation, and their rate."""
    if op.kind not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
        return 0, 1
    (kind, left), (_, right) = (ops[operand].shapes[0] for operand in op.operands[:2])
    rate, result = PRODUCTS / (2 if kind == "f32" else 1), op.shapes[0][1]
    if "__cudnn$fmha" in op.text:
        half = 2 if "CAUSAL" in op.text else 1
        return 4 * math.prod(left) * right[1] / half * (
            2.5 if "Backward" in op.text else 1
        ), ATTENTION
    if op.kind == "convolution" or "__cudnn$conv" in op.text:
        kernel, *images = sorted([left, right, result], key=lambda dims: math.prod(dims[1:-1]))
        return 2 * math.prod(kernel) * min(math.prod(dims[:-1]) for dims in images), rate
    axes = re.search(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)', op.text)
    inner = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes[1])) if axes else 0
    return 2 * math.prod(result) * inner, rate
