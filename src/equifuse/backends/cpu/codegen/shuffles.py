"""Rearranging numbers among the lanes of vectors."""

from __future__ import annotations

from collections.abc import Sequence

from equifuse.backends.cpu.codegen.emit import Function, Real


def transpose(f: Function, vectors: Sequence[Real]) -> list[Real]:
    """Transpose a square of ``lanes`` vectors. Shuffles within 128 bits are the cheap ones, so those come first."""
    lanes = f.tile.lanes
    group = 16 // f.tile.itemsize  # The lanes in 128 bits.
    rows = list(vectors)
    half = group // 2
    # Transpose each small square of group × group numbers, by interleaving pairs of vectors.
    low = [start + k + source for start in range(0, lanes, group) for k in range(half) for source in (0, lanes)]
    for _ in range(half.bit_length()):
        pairs = [(rows[start + k], rows[start + k + half]) for start in range(0, lanes, group) for k in range(half)]
        rows = [a.shuffle(b, [lane + shift for lane in low]) for a, b in pairs for shift in (0, half)]
    # Then transpose the small squares as wholes.
    even = [start + k for start in range(0, 2 * lanes, 2 * group) for k in range(group)]
    for _ in range((lanes // group).bit_length() - 1):
        pairs = [(rows[k], rows[k + group]) for k in even if k < lanes]
        rows = [a.shuffle(b, [lane + shift for lane in even]) for shift in (0, group) for a, b in pairs]
    return rows


def fold(f: Function, vectors: Sequence[Real]) -> Real:
    """Lane ``n`` of the result is the sum of the lanes of vector ``n``. There are at most as many vectors as lanes."""
    lanes, bit = f.tile.lanes, 1
    while bit < lanes:  # Each round adds pairs of lanes, and so packs two vectors into one.
        keep = [lane + lanes * bool(lane & bit) for lane in range(lanes)]
        swap = [(lane ^ bit) + lanes * bool(lane & bit) for lane in range(lanes)]
        merged = [a.shuffle(b, keep) + a.shuffle(b, swap) for a, b in zip(vectors[::2], vectors[1::2], strict=False)]
        if len(vectors) % 2:
            merged.append(vectors[-1] + vectors[-1].shuffle(vectors[-1], swap))
        vectors, bit = merged, 2 * bit
    return vectors[0]


def unzip(f: Function, vectors: Sequence[Real]) -> list[Real]:
    """``lanes`` copies, each with its components side by side, as one vector for each component."""
    lanes, dim = f.tile.lanes, len(vectors)
    if dim % 2 == 0:  # Separate the even components from the odd ones, and go on with each half.
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        even = unzip(f, [a.shuffle(b, range(0, 2 * lanes, 2)) for a, b in pairs])
        odd = unzip(f, [a.shuffle(b, range(1, 2 * lanes, 2)) for a, b in pairs])
        return [x for pair in zip(even, odd, strict=True) for x in pair]
    # With an odd number of components, no two copies of one lie in the same lane: blend first, then move once.
    components = []
    for k in range(dim):
        places = [divmod(u * dim + k, lanes) for u in range(lanes)]
        blended = _blend(vectors, {lane: vector for vector, lane in places})
        components.append(blended.shuffle(blended, [lane for _, lane in places]))
    return components


def rezip(f: Function, components: Sequence[Real]) -> list[Real]:
    """The inverse of :func:`unzip`."""
    lanes, dim = f.tile.lanes, len(components)
    if dim % 2 == 0:
        alternate = [lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)]
        pairs = zip(rezip(f, components[::2]), rezip(f, components[1::2]), strict=True)
        return [a.shuffle(b, half) for a, b in pairs for half in (alternate[:lanes], alternate[lanes:])]
    moved = []
    for k, x in enumerate(components):
        copy_in = {(u * dim + k) % lanes: u for u in range(lanes)}
        moved.append(x.shuffle(x, [copy_in[lane] for lane in range(lanes)]))
    vectors = []
    for number in range(dim):
        component_in = {lane: (number * lanes + lane) % dim for lane in range(lanes)}
        vectors.append(_blend(moved, component_in))
    return vectors


def _blend(vectors: Sequence[Real], source: dict[int, int]) -> Real:
    """Each lane from the same lane of the vector ``source[lane]``."""
    lanes = len(source)
    first, *others = sorted(set(source.values()))
    x = vectors[first]
    for other in others:
        x = x.shuffle(vectors[other], [lane + lanes * (source[lane] == other) for lane in range(lanes)])
    return x
