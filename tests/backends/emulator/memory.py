"""Memory that refuses a stray or misaligned access, and any two accesses that no barrier orders."""

import ctypes

import numpy as np


class FaultError(Exception):
    """On a GPU, the kernel would stop or give results that depend on timing."""


class Memory:
    """``spans`` are the address and size of each piece of host memory that a kernel may touch."""

    def __init__(self, name, spans, base=0):
        self.name, self.base = name, base
        self.spans = [(start - base, size, (ctypes.c_char * size).from_address(start)) for start, size in spans]
        self.reads, self.writes = [], []  # Since the last barrier: addresses, threads, and for writes, bits.
        self.warp_barriers = 0
        self.read_by_block, self.written_by_block = [[]], [[]]

    def load(self, addresses, threads, dtype, count):
        """``count`` consecutive numbers for each thread."""
        cells, offsets, places = self._locate(addresses, dtype, count)
        self.reads.append((places, threads, self.warp_barriers, None))
        return cells[offsets]

    def store(self, addresses, threads, values):
        cells, offsets, places = self._locate(addresses, values.dtype, len(values))
        self.writes.append((places, threads, self.warp_barriers, values.view(f"u{values.itemsize}")))
        cells[offsets] = values

    def _locate(self, addresses, dtype, count):
        size = np.dtype(dtype).itemsize
        if (addresses % (size * count)).any():
            raise FaultError(f"An access to {self.name} memory is not aligned to its {size * count} bytes.")
        low, high = int(addresses.min()), int(addresses.max()) + size * count
        places = addresses + size * np.arange(count)[:, None]
        for start, length, data in self.spans:
            if start <= low and high <= start + length:
                return np.ndarray(length - size + 1, dtype, data, strides=(1,)), places - start, places
        raise FaultError(f"An access to {self.name} memory is out of bounds.")

    def barrier(self):
        """Each access is held against the first and the last write to its address."""
        reads, writes = self.reads, self.writes
        self.reads, self.writes = [], []
        if not self.base:
            self.read_by_block[-1] += [places.ravel() for places, *_ in reads]
            self.written_by_block[-1] += [places.ravel() for places, *_ in writes]
        if not writes:
            return
        place, thread, epoch, bits = _columns(writes + reads)
        count = sum(entry[0].size for entry in writes)
        order = np.argsort(place[:count], kind="stable")
        written = place[order]
        first, stop = (np.searchsorted(written, place, side) for side in ("left", "right"))
        mine = np.flatnonzero(first < stop)
        for other in (order[first[mine]], order[stop[mine] - 1]):
            same_warp = thread[mine] // 32 == thread[other] // 32
            ordered = (thread[mine] == thread[other]) | (same_warp & (epoch[mine] != epoch[other]))
            if not (ordered | ((mine < count) & (bits[mine] == bits[other]))).all():
                raise FaultError(f"Two threads race on {self.name} memory.")

    def end_block(self):
        self.barrier()
        self.read_by_block.append([])
        self.written_by_block.append([])

    def end_launch(self):
        """No block may touch what another one writes."""
        written = [_distinct(parts) for parts in self.written_by_block]
        everything = np.concatenate(written)
        for block, reads in enumerate(self.read_by_block):
            touched = _distinct([written[block], *reads])
            if np.isin(everything, touched).sum() != len(written[block]):
                raise FaultError("Two blocks race on global memory.")


def _columns(accesses):
    sizes = [places.size for places, *_ in accesses]
    return (
        np.concatenate([places.ravel() for places, *_ in accesses]),
        np.concatenate([threads for places, threads, *_ in accesses for _ in places]),
        np.repeat([epoch for _, _, epoch, _ in accesses], sizes),
        np.concatenate(
            [np.zeros(n, "u8") if x[3] is None else x[3].ravel() for x, n in zip(accesses, sizes, strict=True)]
        ),
    )


def _distinct(parts):
    places = np.sort(np.concatenate([np.zeros(0, np.int64), *parts]))
    return places[np.diff(places, prepend=-1) != 0]
