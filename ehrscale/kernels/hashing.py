"""The subject hash: SplitMix64 for integers, FNV-1a and then SplitMix64 for text."""

import numpy as np

from ehrscale.kernels.jit import Array, inlined, kernel


@inlined
def splitmix64(state: np.uint64) -> np.uint64:
    """Mix 64 bits.

    Args:
        state: Any bits.

    Returns:
        Their hash. Successive states give a stream of random numbers.
    """
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def hash_integers(numbers: Array) -> Array:
    """Hash integers with SplitMix64.

    Args:
        numbers: Integers of up to 64 bits.

    Returns:
        A uint64 for each.
    """
    hashes = np.empty(len(numbers), np.uint64)
    for i in range(len(numbers)):
        hashes[i] = splitmix64(np.uint64(numbers[i]))
    return hashes


@kernel
def top_bits_of_hashes(numbers: Array, bits: int) -> Array:
    """Hash integers, and keep the top bits.

    Args:
        numbers: Integers of up to 64 bits.
        bits: How many to keep, from 1 to 16.

    Returns:
        A uint16 for each.
    """
    tops = np.empty(len(numbers), np.uint16)
    for i in range(len(numbers)):
        tops[i] = splitmix64(np.uint64(numbers[i])) >> np.uint64(64 - bits)
    return tops


@kernel
def integers_hashed_to(count: int, bits: int, top: int) -> Array:
    """Find the integers whose hashes start with some bits.

    Args:
        count: The integers from 0 to one under this are tried.
        bits: How many top bits are compared. With 0, every integer matches.
        top: What those bits must be.

    Returns:
        The integers, ascending.
    """
    matching = [np.int64(0) for _ in range(0)]  # An empty list whose type numba can infer.
    for number in range(count):
        # In two steps, because a shift by all 64 bits is undefined.
        if splitmix64(np.uint64(number)) >> np.uint64(1) >> np.uint64(63 - bits) == top:
            matching.append(np.int64(number))
    return np.array(matching)


@kernel
def hash_texts(utf8: Array, ends: Array) -> Array:
    """Hash texts with FNV-1a and then SplitMix64.

    Args:
        utf8: The texts' bytes, end to end.
        ends: The position after each text's last byte.

    Returns:
        A uint64 for each text.
    """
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
    """Turn a hash into a uniform draw.

    Args:
        hashed: Random bits, of which the top 52 are used.

    Returns:
        A number strictly between 0 and 1.
    """
    return (float(hashed >> np.uint64(12)) + 0.5) / 2.0**52
