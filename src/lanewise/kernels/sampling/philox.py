"""Philox4x32-10, and the words that it gives to each index."""

from __future__ import annotations

from typing import Generic, NamedTuple

from lanewise.kernels.launch import N
from lanewise.lang import (
    I64,
    U16,
    U32,
    U64,
    Lanes,
    Type,
    concatenate,
    constant,
    dialect,
    iota,
    where,
)

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 2**32 - 1
BLOCK_BYTES = 16

# The counter's third word says what kind of word is drawn. Each distribution has kinds of its own,
# so all are independent under one seed. A pair gives the high and the low half of a uniform.
POISSON, NORMAL, UNIFORM, BINOMIAL = (0, 1), (2, 3), (4, 5), (6, 7)
EXPONENTIAL, GAMMA_BOOST = (8, 9), 10
ROUNDING = {U32: 12, U16: 13}
GAMMA_ATTEMPTS = range(256, 320)


class Key(NamedTuple, Generic[N]):
    seed: N
    stream: N


def block_words(key: Key[Lanes], block: Lanes, kind: Lanes | int) -> list[Lanes]:
    """The words of indices 4·block to 4·block + 3, each in the low 32 bits of a lane.

    On a CPU the lanes are uint64 whose high halves hold anything. Vector multipliers ignore those
    halves, so the rounds need no shuffles. A device's registers have 32 bits, and so do its lanes.
    """
    lane = U32 if dialect().scalar_lanes else U64

    def halves(x: Lanes) -> tuple[Lanes, Lanes]:
        return x.to(lane), (x >> 32).to(lane)

    round_keys = list(halves(key.seed.view(U64)))
    (a, b), c, d = halves(block), constant(kind, I64).to(lane), key.stream.to(lane)
    for _ in range(10):
        p, q = (halves((x.to(U64) & _WORD) * m) for x, m in zip((a, c), _MULTIPLIERS, strict=True))
        a, b, c, d = q[1] ^ (b ^ round_keys[0]), q[0], p[1] ^ (d ^ round_keys[1]), p[0]
        round_keys = [word + step for word, step in zip(round_keys, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def word_at(key: Key[Lanes], index: Lanes, kind: int, type: Type = U32) -> Lanes:
    """One uint32, or half of one, for each index. The rest of its block is thrown away."""
    if type == U16:
        return (word_at(key, index >> 1, kind) >> ((index.to(U32) & 1) * 16)).to(U16)
    a, b, c, d = block_words(key, index >> 2, kind)
    odd = (index & 1) != 0
    return where((index & 2) != 0, where(odd, d, c), where(odd, b, a)).to(U32)


def words_in_order(key: Key[Lanes], block: Lanes, kind: int, count: int) -> Lanes:
    """The words of `count` blocks in order, two to a lane. `count` lanes fill two vectors."""
    # Blocks are dealt to lanes so that sorting their words moves none across a vector's halves.
    n = max(count // 2, 2)
    order = [lane // n * n + lane % n // 2 + lane % 2 * (n // 2) for lane in range(count)]
    a, b, c, d = block_words(key, block + iota(U64, count).shuffle(order), kind)
    picks = [order.index(number) + pair for number in range(count) for pair in (0, count)]
    return concatenate([(a & _WORD) | (b << 32), (c & _WORD) | (d << 32)]).shuffle(picks)
