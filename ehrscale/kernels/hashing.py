"""The subject hash: SplitMix64 for integers, FNV-1a and then SplitMix64 for text."""

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel


@inlined
def splitmix64(state: np.uint64) -> np.uint64:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def hash_integers(numbers: Array) -> Array:
    hashes = np.empty(len(numbers), np.uint64)
    for i in range(len(numbers)):
        hashes[i] = splitmix64(np.uint64(numbers[i]))
    return hashes


@kernel
def top_bits_of_hashes(numbers: Array, bits: int) -> Array:
    """Up to 16 of them."""
    tops = np.empty(len(numbers), np.uint16)
    for i in range(len(numbers)):
        tops[i] = splitmix64(np.uint64(numbers[i])) >> np.uint64(64 - bits)
    return tops


@kernel
def integers_hashed_to(count: int, bits: int, top: int) -> Array:
    """The integers below `count` whose hash has these top bits."""
    found = [np.int64(0) for _ in range(0)]
    for number in range(count):
        # In two steps, because a shift by all 64 bits is undefined.
        if splitmix64(np.uint64(number)) >> np.uint64(1) >> np.uint64(63 - bits) == top:
            found.append(np.int64(number))
    return np.array(found)


@kernel
def hash_texts(utf8: Array, ends: Array) -> Array:
    """Hash texts that lie end to end in `utf8`."""
    hashes = np.empty(len(ends), np.uint64)
    start = 0
    for i in range(len(ends)):
        state = np.uint64(0xCBF29CE484222325)
        for position in range(start, ends[i]):
            state = (state ^ np.uint64(utf8[position])) * np.uint64(0x100000001B3)
        hashes[i] = splitmix64(state)
        start = ends[i]
    return hashes


@inlined
def uniform_of(hashed: np.uint64) -> float:
    """A hash as a number in (0, 1)."""
    return (float(hashed >> np.uint64(12)) + 0.5) / 2.0**52
