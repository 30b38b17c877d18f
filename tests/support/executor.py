"""Runs PTX on the CPU: translates it to C, and checks every access for bounds and alignment.

It serves kernels with no shared memory. Their threads run one after another, unless they shuffle.
Each lane of a warp then runs to its next shuffle, where all the lanes in its mask must have arrived
too. An instruction that it does not know is an error, never a no-op.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from fastpe_kernels import store


class Fault(AssertionError):
    """The kernel did something that a GPU would refuse, or get wrong."""


class Region(ctypes.Structure):
    """An allocation. `writes`, if not null, has a counter for each of its bytes."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("first", "size", "writes"))


_PRELUDE = r"""
#include <math.h>
#include <stdint.h>
#include <string.h>
typedef uint64_t u64; typedef int64_t s64; typedef uint32_t u32; typedef int32_t s32;
typedef uint16_t u16; typedef int16_t s16; typedef uint8_t u8; typedef int8_t s8;
typedef struct { u64 first, size, writes; } Region;
typedef struct { const Region *regions; u64 count, executed, fault, address; } State;
/* A thread that can stop. `site` is the instruction that it waits at: 0 at first, -1 at its end. */
typedef struct { s64 site; u64 mask, sent, source, got, special[7], saved[SAVED]; } Lane;
static inline float f32(u64 r) { u32 b = r; float f; memcpy(&f, &b, 4); return f; }
static inline double f64(u64 r) { double f; memcpy(&f, &r, 8); return f; }
static inline u64 of_f32(float f) { u32 b; memcpy(&b, &f, 4); return b; }
static inline u64 of_f64(double f) { u64 b; memcpy(&b, &f, 8); return b; }
/* To a 16-bit float with that many bits of mantissa, by scaling and rounding to nearest even. */
static u64 narrow(float f, int mantissa) {
  int bias = (1 << (14 - mantissa)) - 1, exponent;
  u64 sign = of_f32(f) >> 31 << 15, infinity = (u64)(2 * bias + 1) << mantissa, bits;
  if (isnan(f)) return 0x7fff;
  if (isinf(f)) return sign | infinity;
  frexp(f, &exponent);
  exponent = f == 0 || exponent - 1 < 1 - bias ? 1 - bias : exponent - 1;
  bits = (u64)rint(ldexp(fabs(f), mantissa - exponent)) + ((u64)(exponent + bias - 1) << mantissa);
  return sign | (bits < infinity ? bits : infinity);
}
static float from_f16(u64 h) {
  int exponent = h >> 10 & 31, mantissa = h & 1023;
  float size = exponent == 31 ? (mantissa ? NAN : INFINITY)
             : exponent ? ldexpf(1024 + mantissa, exponent - 25) : ldexpf(mantissa, -24);
  return h & 0x8000 ? -size : size;
}
static inline float flushed(float f) { return fabsf(f) < 0x1p-126f ? copysignf(0, f) : f; }
static u64 field(u64 length) { return length >= 64 ? ~(u64)0 : ((u64)1 << length) - 1; }
static __attribute__((noinline)) int bad(State *s, u64 at, u64 size, int write) {
  s->address = at;
  if (at % size) return s->fault = 1;
  for (const Region *r = s->regions + s->count; r-- != s->regions;)
    if (at >= r->first && at - r->first < r->size && size <= r->size - (at - r->first)) {
      if (write && r->writes) for (u64 i = 0; i < size; i++) ((u8 *)r->writes)[at - r->first + i]++;
      return 0;
    }
  return s->fault = 2 + write;
}
"""
_DRIVER = r"""
static void run_warp(State *s, const u64 *param, Lane *warp, int lanes) {
  for (u64 running = field(lanes); running && !s->fault;) {
    for (int k = 0; k < lanes; k++) if (running >> k & 1) thread(s, param, warp + k);
    int waiting = running = 0;
    for (int k = 0; k < lanes && !s->fault; k++) {
      Lane *own = warp + k;
      int met = 1;
      if (own->site < 0) continue;
      waiting = 1, s->address = own->mask;
      if (!(own->mask >> k & 1) || !(own->mask >> own->source & 1)) s->fault = 4;
      for (int other = 0; other < 32; other++) if (own->mask >> other & 1) {
        if (other >= lanes || warp[other].site < 0) s->fault = 5;
        else met &= warp[other].site == own->site && warp[other].mask == own->mask;
      }
      if (met && !s->fault) own->got = warp[own->source].sent, running |= (u64)1 << k;
    }
    if (waiting && !running && !s->fault) s->fault = 6;
  }
}
void run(State *s, const u64 *param, u64 first, u64 last, const u64 *size) {
  Lane warp[32];
  for (u64 block = first; block < last; block++)
    for (u64 tid = 0, count = size[3] * size[4]; tid < count && !s->fault; tid++) {
      u64 special[] = {block % size[0], block / size[0] % size[1], block / size[0] / size[1],
                       size[3], size[4], tid % size[3], tid / size[3]};
      warp[tid % 32].site = 0;
      memcpy(warp[tid % 32].special, special, sizeof special);
      if (tid % 32 == 31 || tid == count - 1) run_warp(s, param, warp, tid % 32 + 1);
    }
}
"""
_FAULTS = {1: "misaligned access", 2: "read out of bounds", 3: "write out of bounds"}
_FAULTS |= {4: "a lane outside its own mask", 5: "a mask with a lane that has returned"}
_FAULTS |= {6: "lanes that wait at different instructions"}
_LANE = "((special[5] + special[6] * special[3]) & 31)"
_SPECIAL = ["%ctaid.x", "%ctaid.y", "%ctaid.z", "%ntid.x", "%ntid.y", "%tid.x", "%tid.y"]
_INFIX = {"add": "+", "sub": "-", "mul": "*", "mul.lo": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _bits(kind):
    return 1 if kind == "pred" else int(kind.lstrip("bfsu"))


def _raw(operand):
    if operand in _SPECIAL:
        return f"special[{_SPECIAL.index(operand)}]"
    if re.fullmatch(r"%[a-z]+\d+|tmp", operand):
        return operand.replace("%", "_")
    if re.fullmatch(r"0[fd][0-9A-F]+", operand):
        return f"0x{operand[2:]}ull"
    return f"{int(operand.rstrip('U'), 0) % 2**64}ull"


def _get(operand, kind):
    if kind in ("f32", "f64"):
        return f"{kind}({_raw(operand)})"
    if kind == "pred":
        return f"({_raw(operand)} & 1)"
    value = f"({kind.replace('b', 'u')}){_raw(operand)}"
    return f"(s64){value}" if kind[0] == "s" else f"(u64){value}"


def _set(register, kind, value):
    if register == "_":
        return ""
    if kind in ("f32", "f64"):
        return f"{_raw(register)} = of_{kind}({value});"
    if kind == "pred":
        return f"{_raw(register)} = ({value}) & 1;"
    return f"{_raw(register)} = ({kind.replace('b', 'u')})({value});"  # signed types extend


def _list(operand):
    return [each.strip() for each in operand.strip("{}").split(",")]


def _access(name, kind, operands):
    write = name.startswith("st")
    place, values = operands if write else operands[::-1]
    base, _, displacement = place.strip("[]").partition("+")
    values, size = _list(values), _bits(kind) // 8
    ctype = f"{'s' if kind[0] == 's' else 'u'}{8 * size}"
    lines = [f"u64 at = {_raw(base)} + {_raw(displacement or '0')};"]
    lines.append(f"if (bad(s, at, {size * len(values)}, {int(write)})) return;")
    for i, value in enumerate(values):
        cell = f"(({ctype} *)at)[{i}]"
        lines.append(f"{cell} = {_raw(value)};" if write else _set(value, ctype, cell))
    return " ".join(lines)


def _atomic_add(kind, place, value):
    """A card's float32 atomics flush subnormals to zero, in the operands and in the sum."""
    cell, flushed = f"*(u{_bits(kind)} *)at", "flushed" if kind == "f32" else ""
    total = f"{flushed}({flushed}({kind}({cell})) + {flushed}({_get(value, kind)}))"
    checked = f"u64 at = {_raw(place.strip('[]'))}; if (bad(s, at, {_bits(kind) // 8}, 1)) return;"
    return f"{checked} {cell} = of_{kind}({total});"


def _convert(opcode, to, source, target, *operands):
    value, mantissa = _get(operands[0], "u16" if source == "f16" else source), {"f": 10, "b": 7}
    if re.fullmatch(r"cvt\.rn\.b?f16(x2)?\.f32", opcode):
        halves = [f"narrow({_get(each, 'f32')}, {mantissa[to[0]]})" for each in operands]
        return _set(target, "u32", " << 16 | ".join(halves))
    if opcode == "cvt.f32.f16":
        return _set(target, to, f"from_f16({value})")
    if opcode in ("cvt.rni.f64.f64", "cvt.rni.f32.f32"):
        return _set(target, to, f"rint({value})")
    if opcode in ("cvt.rni.s32.f32", "cvt.rni.s32.f64"):
        saturated = f"fmax(INT32_MIN, fmin(INT32_MAX, rint({value})))"
        return _set(target, to, f"isnan({value}) ? 0 : {saturated}")
    if re.fullmatch(r"cvt\.(f64\.f32|rn\.f32\.f64|rn\.f(32|64)\.[su]\d+|[su]\d+\.[su]\d+)", opcode):
        return _set(target, to, value)
    return None


def _move(kind, target, source):
    if target.startswith("{"):
        size = _bits(kind) // len(parts := _list(target))
        return " ".join(
            _set(p, f"u{size}", f"{_raw(source)} >> {i * size}") for i, p in enumerate(parts)
        )
    if source.startswith("{"):
        size = _bits(kind) // len(parts := _list(source))
        joined = " | ".join(f"{_get(p, f'u{size}')} << {i * size}" for i, p in enumerate(parts))
        return _set(target, kind.replace("f", "u"), joined)
    kind = kind.replace("f", "u")
    return _set(target, kind, _get(source, kind))


def _compute(name, kind, target, *operands):
    real, bits = kind[0] == "f", _bits(kind)
    a, b, c, *_ = [_get(each, kind) for each in operands] + [None] * 2
    if name in ("shl", "shr"):
        count = _get(operands[1], "u32")
        shift = f"{a} {'<<' if name == 'shl' else '>>'} ({count} > 63 ? 63 : {count})"
        keeps_sign = name == "shr" and kind[0] == "s"
        return _set(target, kind, shift if keeps_sign else f"{count} >= {bits} ? 0 : {shift}")
    if name == "selp":
        return _set(target, kind, f"{_get(operands[2], 'pred')} ? {a} : {b}")
    if name.startswith("setp."):
        test = name[5:]
        unordered = f"(isnan({a}) || isnan({b}))" if real else "0"
        tests = {key: f"!{unordered} && {a} {symbol} {b}" for key, symbol in _COMPARE.items()}
        tests |= {f"{key}u": f"{unordered} || {a} {symbol} {b}" for key, symbol in _COMPARE.items()}
        tests |= {"nan": unordered, "num": f"!{unordered}"}
        return test in tests and _set(target, "pred", tests[test])
    if name in ("mul.wide", "mad.wide"):
        wide = f"{kind[0]}{2 * bits}"
        return _set(target, wide, f"{a} * {b}" + (f" + {_get(operands[2], wide)}" if c else ""))
    if name in ("bfi", "bfe") and kind[0] != "s":
        at, length = (_get(each, "u8") for each in operands[-2:])
        mask = f"(field({length}) << {at})"
        inserted = f"({b} & ~{mask}) | ({a} << {at} & {mask})"
        return _set(target, kind, inserted if name == "bfi" else f"({a} & {mask}) >> {at}")
    if name == "lop3":
        table, terms = int(operands[3], 0), []
        for row in (row for row in range(8) if table >> row & 1):
            terms.append("&".join("~" * (1 - (row >> k & 1)) + x for k, x in enumerate((c, b, a))))
        return _set(target, kind, " | ".join(terms))
    if name == "prmt" and operands[2].isdecimal() and not int(operands[2]) & 0x8888:
        picks = (int(operands[2]) >> 4 * i & 7 for i in range(4))
        moved = (f"(({b} << 32 | {a}) >> {8 * k} & 255) << {8 * i}" for i, k in enumerate(picks))
        return _set(target, kind, " | ".join(moved))
    forms = {key: f"{a} {symbol} {b}" for key, symbol in _INFIX.items()}
    forms |= {"neg": f"-{a}", "not": f"~{a}"}
    if real:
        forms |= {"abs": f"fabs({a})", "rsqrt.approx": f"1 / sqrt({a})"}
        forms["fma.rn"] = f"{'fmaf' if bits == 32 else 'fma'}({a}, {b}, {c})"
    else:
        forms |= {"abs": f"{a} < 0 ? -{a} : {a}", "mad.lo": f"{a} * {b} + {c}"}
        forms |= {"min": f"{a} < {b} ? {a} : {b}", "max": f"{a} > {b} ? {a} : {b}"}
    if kind == "u64":
        forms["mul.hi"] = f"(unsigned __int128){a} * {b} >> 64"
    if kind == "u32":
        forms["mul.hi"] = f"{a} * {b} >> 32"
    return name in forms and _set(target, kind, forms[name])


def _packed(name, target, *operands):
    """Two float32 in each 64-bit register."""
    halves = []
    for shift in (0, 32):
        a, b, *c = (f"f32({_raw(each)} >> {shift})" for each in operands)
        forms = {key: f"{a} {_INFIX[key]} {b}" for key in ("add", "sub", "mul")}
        forms["fma.rn"] = f"fmaf({a}, {b}, {''.join(c)})"
        if name not in forms:
            return None
        halves.append(f"of_f32({forms[name]}) << {shift}")
    return _set(target, "u64", " | ".join(halves))


def _statement(opcode, operands):
    name, _, kind = opcode.rpartition(".")
    if opcode == "ret":
        return "s->executed += n; lane->site = -1; return;"
    if opcode in ("bra", "bra.uni"):
        return f"goto {operands[0].replace('$', '')};"
    if kind == "f32x2":
        return _packed(name, *operands)
    if not re.fullmatch(r"pred|[bfsu](8|16|32|64)", kind):
        return None
    if name == "ld.param":
        word, displacement = re.search(r"(\w+)(\+\d+)?\]", operands[1]).groups("0")
        return _set(operands[0], kind.replace("f", "u"), f"param[{word}] >> 8 * {displacement}")
    if re.fullmatch(r"(ld|st)\.global(\.v[24])?", name):
        return _access(name, kind, operands)
    if name == "red.global.add" and kind[0] == "f":
        return _atomic_add(kind, *operands)
    if name.startswith("cvt."):
        return _convert(opcode, name.rpartition(".")[2], kind, *operands)
    return _move(kind, *operands) if name == "mov" else _compute(name, kind, *operands)


def _shuffle(site, operands):
    """Stops the thread at a shuffle, and goes on once the warp has met."""
    target, sent, distance, last = (*operands[0].split("|")[:1], *map(_raw, operands[1:4]))
    # The last operand has no segments here. A lane beyond it would read its own value.
    other = f"({_LANE} ^ ({distance} & 31))"
    source = f"{last} > 31 ? 32 : {other} <= {last} ? {other} : {_LANE}"
    after = _set(target, "b32", "lane->got")
    return (
        f"lane->mask = (u32){_raw(operands[-1])}; lane->sent = {sent}; lane->source = {source}; "
        f"lane->site = {site}; s->executed += n; return; case {site}: {after};"
    )


def instructions(ptx):
    """(guard, opcode, operands) for each instruction, and (None, None, name) for each label."""
    text = re.sub(r"//.*", "", ptx)
    body = text[text.index("{", text.index(".entry")) + 1 : text.rindex("}")]
    for line in re.sub(r"(?m)^(\$\w+:)", r"\1;", body).split(";"):
        line = re.sub(r"^[\s{}]+", "", line).strip()
        if line.endswith(":"):
            yield None, None, line[:-1]
        elif line and not line.startswith((".reg", ".pragma")):
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", line, re.S).groups()
            yield (
                guard,
                opcode,
                [each.strip() for each in re.findall(r"\{[^}]*\}|[^,\s][^,]*", rest)],
            )


def translate(ptx):
    declared = re.findall(r"\.reg \S+\s+%([a-z]+)<(\d+)>", ptx)
    names = [f"_{prefix}{i}" for prefix, count in declared for i in range(int(count))]
    words = ", ".join(re.findall(r"\.param \S+ (\w+)", ptx))  # each names its place in the block
    stops = "shfl." in ptx
    # A thread that stops keeps its registers in its `Lane`.
    kept = "".join(f"\n#define {name} lane->saved[{k}]" for k, name in enumerate(names))
    lines = [f"enum {{ {words} }}; u64 n = 0, tmp, *special = lane->special;"]
    lines += [kept if stops else f"u64 {', '.join(names)};", "switch (lane->site) { case 0:;"]
    for site, (guard, opcode, operands) in enumerate(instructions(ptx), 1):
        if opcode is None:
            lines.append(f"{operands.replace('$', '')}:;")
            continue
        waits = opcode == "shfl.sync.bfly.b32"
        statement = _shuffle(site, operands) if waits else _statement(opcode, operands)
        if not statement:
            raise NotImplementedError(f"the executor does not know {opcode} {operands}")
        condition = "" if guard is None else f"if ({'!' * ('!' in guard)}{_raw(guard.lstrip('!'))})"
        lines.append(f"n++; {condition} {{ {statement} }}")
    head = "static void thread(State *s, const u64 *param, Lane *lane) {"
    return "\n".join(
        [f"#define SAVED {len(names) if stops else 1}", _PRELUDE, head, *lines, "}}", _DRIVER]
    )


@functools.cache
def _compiled(ptx):
    source = translate(ptx)
    folder = store.directory() / "executor"
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            flags = ["-O0", "-w", "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", "-xc", "-"]
            command = [os.environ.get("CC", "cc"), *flags, "-lm", "-o", f"{scratch}/kernel.so"]
            subprocess.run(command, input=source.encode(), check=True)
            Path(scratch, "kernel.so").replace(library)
    run = ctypes.CDLL(str(library)).run
    run.argtypes = (ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_uint64] * 2, ctypes.c_void_p)
    return run


def execute(ptx, parameters, blocks, shape, regions):
    """Run a range of blocks, and return how many instructions they executed.

    `shape` is the grid's x, y and z, then a block's x and y.
    """
    declared = re.findall(r"\.param (\S+)", ptx[ptx.index(".entry") :].partition(")")[0])
    if set(declared) != {".u64"} or len(parameters) != 8 * len(declared):
        raise Fault(f"{len(parameters)} bytes of arguments for the parameters {declared}")
    table = (Region * len(regions))(*regions)
    state = (ctypes.c_uint64 * 5)(ctypes.addressof(table), len(regions))
    _compiled(ptx)(state, parameters, blocks.start, blocks.stop, (ctypes.c_uint64 * 5)(*shape))
    if state[3]:
        raise Fault(f"{_FAULTS[state[3]]} at {state[4]:#x}")
    return state[2]
