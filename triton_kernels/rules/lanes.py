"""What the CPU's rule kernel does to a block of 64 entries at once, written as LLVM's vector code.

A block is an address at which 64 entries lie side by side. A test gives a word, with bit i for entry i.
numba's own vectoriser makes no such word, and gives up on a loop that prefetches.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls

from __future__ import annotations

import functools

import torch
from llvmlite import ir
from numba import float64, int64
from numba.core import cgutils
from numba.extending import intrinsic

from .tasks import DTYPES, UNSIGNED

LANES = 64
_CACHE_LINE = 64
_TO_READ_FROM_L2 = 0, 2, 1  # the arguments of llvm.prefetch
_INT32, _INT64, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()


def _vector(lane, count=LANES):
    return ir.VectorType(lane, count)


def _spread(code, number):
    """The same number in every lane."""
    lanes = _vector(number.type)(ir.Undefined)
    return code.shuffle_vector(code.insert_element(lanes, number, _INT32(0)), lanes, _vector(_INT32)(None))


def _load(code, block, lane):
    return code.load(code.inttoptr(block, _vector(lane).as_pointer()), align=1)


def _call(code, name, result, *arguments):
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return code.call(cgutils.get_or_insert_function(code.module, signature, name), arguments)


def _word(code, tests):
    # The empty assembly stops LLVM from carrying the tests across a branch as they are, a byte at a time.
    return code.asm(ir.FunctionType(_INT64, [_INT64]), "", "=r,0", [code.bitcast(tests, _INT64)], False)


def _choose(code, number, builders):
    """The result of the builder for this number. The last serves all other numbers too."""
    blocks = {case: code.append_basic_block() for case in builders}
    switch, after, results = code.switch(number, [*blocks.values()][-1]), code.append_basic_block(), []
    for case, block in blocks.items():
        switch.add_case(number.type(case), block)
        code.position_at_end(block)
        results.append((builders[case](), code.block))
        code.branch(after)
    code.position_at_end(after)
    chosen = code.phi(results[0][0].type)
    for result in results:
        chosen.add_incoming(*result)
    return chosen


def _by_width(code, width, build):
    return _choose(code, width, {size: functools.partial(build, size) for size in (8, 4, 2, 1)})


def _numbers(code, block, width, mantissa):
    """A block of any dtype, as float64."""
    doubles = _vector(_DOUBLE)

    def whole(convert):
        def of_width(size):
            return convert(_load(code, block, ir.IntType(8 * size)), doubles)

        return _by_width(code, width, of_width)

    def sixteen_bits(bits):
        # Move the exponent and mantissa to where float32 has them, and correct the exponent's bias.
        words, infinity = _vector(_INT32), 0x7FFF >> bits << bits
        entries = code.sext(_load(code, block, ir.IntType(16)), words)
        size, sign = code.and_(entries, words(0x7FFF)), code.and_(entries, words(-1 << 31))
        top = code.select(code.icmp_unsigned(">=", size, words(infinity)), words(255 << 23), words(0))
        moved = code.or_(code.or_(code.shl(size, words(23 - bits)), top), sign)
        wide = code.fpext(code.bitcast(moved, _vector(ir.FloatType())), doubles)
        return code.fmul(wide, doubles(2.0 ** (127 - (0x7FFF >> bits + 1))))

    builders = {
        DTYPES[torch.float32]: lambda: code.fpext(_load(code, block, ir.FloatType()), doubles),
        DTYPES[torch.float64]: lambda: _load(code, block, _DOUBLE),
        DTYPES[torch.float16]: lambda: sixteen_bits(DTYPES[torch.float16]),
        DTYPES[torch.bfloat16]: lambda: sixteen_bits(DTYPES[torch.bfloat16]),
        UNSIGNED: lambda: whole(code.uitofp),
        0: lambda: whole(code.sitofp),
    }
    return _choose(code, mantissa, builders)


@intrinsic
def keys_within(_typing, block, width, flip, lowest, span):
    """Which entries have a key from `lowest` to `lowest + span`. See `table` for what a key is."""

    def build(_context, code, _signature, arguments):
        def of_width(size):
            lane = ir.IntType(8 * size)
            flip, lowest, span = (_spread(code, code.trunc(each, lane)) for each in arguments[2:])
            entries = _load(code, arguments[0], lane)
            keys = code.xor(entries, code.and_(code.ashr(entries, entries.type(8 * size - 1)), flip))
            return _word(code, code.icmp_unsigned("<=", code.sub(keys, lowest), span))

        return _by_width(code, arguments[1], of_width)

    return int64(int64, int64, int64, int64, int64), build


@intrinsic
def counts_from(_typing, block, width, mantissa, start):
    """Which entries are `start` plus their own index."""

    def build(_context, code, _signature, arguments):
        block, width, mantissa, start = arguments

        def as_int64():  # the usual dtype, which most CPUs are slow to turn into floats
            counts = code.add(_spread(code, start), _vector(_INT64)([*range(LANES)]))
            return _word(code, code.icmp_signed("==", _load(code, block, _INT64), counts))

        def as_floats():
            indices = _vector(_DOUBLE)([*map(float, range(LANES))])
            counts = code.fadd(_spread(code, code.sitofp(start, _DOUBLE)), indices)
            return _word(code, code.fcmp_ordered("==", _numbers(code, block, width, mantissa), counts))

        return _choose(code, code.or_(mantissa, code.sub(width, _INT64(8))), {0: as_int64, 1: as_floats})

    return int64(int64, int64, int64, int64), build


@intrinsic
def sum_of_gaps(_typing, block, width, mantissa, other, other_width, other_mantissa, kept, scale):
    """Over the entries that are `kept`, each scaled and rounded down. Equal infinities are no gap."""

    def build(_context, code, _signature, arguments):
        ours, theirs = _numbers(code, *arguments[:3]), _numbers(code, *arguments[3:6])
        bits = code.and_(_spread(code, arguments[6]), _vector(_INT64)([1 << lane for lane in range(LANES)]))
        kept, scale = code.icmp_unsigned("!=", bits, bits.type(0)), _spread(code, arguments[7])
        gaps = _call(code, f"llvm.fabs.v{LANES}f64", ours.type, code.fsub(ours, theirs))
        gaps = _call(code, f"llvm.floor.v{LANES}f64", ours.type, code.fmul(gaps, scale))
        gaps = code.select(code.and_(kept, code.fcmp_unordered("!=", ours, theirs)), gaps, ours.type(0.0))
        while half := gaps.type.count // 2:
            halves = (_vector(_INT32, half)([*range(start, start + half)]) for start in (0, half))
            gaps = code.fadd(*(code.shuffle_vector(gaps, gaps, each) for each in halves))
        return code.extract_element(gaps, _INT32(0))

    return float64(*[int64] * 7, float64), build


@intrinsic
def prefetch(_typing, block, width):
    """Ask for a block that will be read soon. It is no fault if there is no memory at the address."""

    def build(_context, code, _signature, arguments):
        def of_width(size):
            for offset in range(0, size * LANES, _CACHE_LINE):
                line = code.inttoptr(code.add(arguments[0], _INT64(offset)), cgutils.voidptr_t)
                _call(code, "llvm.prefetch.p0i8", ir.VoidType(), line, *map(_INT32, _TO_READ_FROM_L2))
            return arguments[0]

        return _by_width(code, arguments[1], of_width)

    return int64(int64, int64), build


@intrinsic
def count_ones(_typing, word):
    return int64(int64), lambda _context, code, _signature, arguments: code.ctpop(*arguments)


@intrinsic
def zeros_before(_typing, word):
    """The index of the lowest bit that is set."""
    return int64(int64), lambda _context, code, _signature, arguments: code.cttz(
        *arguments, cgutils.false_bit
    )


@intrinsic
def lowest_run(_typing, word):
    """Only the lowest run of ones. The carry may overflow, which numba's own `+` leaves undefined."""

    def build(_context, code, _signature, arguments):
        [word] = arguments
        return code.and_(word, code.not_(code.add(word, code.and_(word, code.neg(word)))))

    return int64(int64), build


@intrinsic
def spare_block(_typing):
    """Room for a block of any dtype, until the calling function returns."""

    def build(_context, code, _signature, _arguments):
        return code.ptrtoint(cgutils.alloca_once(code, _vector(_INT64), zfill=True), _INT64)

    return int64(), build
