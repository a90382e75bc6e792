"""The calls into glibc's allocator and Linux that `heap.py` needs. Check `is_in_charge` before any other."""

import ctypes
import mmap
import os
import sys
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

# The largest size that glibc learns to serve from its heap is 32 MiB. A larger one gets a mapping of its own.
BLOCK_BYTES = 31 * 2**20


class _Statistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, c_size_t) for name in _names.split()]


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL("libc.so.6")
    libc.malloc.restype = libc.sbrk.restype = c_void_p
    libc.mallinfo2.restype = _Statistics
    return libc


def is_in_charge() -> bool:
    """Whether this thread's tensors come from the main heap of glibc 2.33 or later, with default settings."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if (
        sys.platform != "linux"
        or is_tuned
        or any(name.startswith(("MALLOC_", "THP_MEM_")) for name in os.environ)
    ):
        return False
    try:
        mallocs = {ctypes.cast(library.malloc, c_void_p).value for library in (_libc(), ctypes.CDLL(None))}
        is_in_heap = torch.UntypedStorage(mmap.PAGESIZE, device="cpu").data_ptr() in _heap()
        return len(mallocs) == 1 and is_in_heap and not _is_address_space_limited()
    except (OSError, AttributeError):  # Another C library, an older glibc, or no /proc.
        return False


def _is_address_space_limited() -> bool:
    """Whether memory that is allocated and never touched counts against a limit."""
    import resource  # Windows has no such module.

    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    return limits != {resource.RLIM_INFINITY} or Path("/proc/sys/vm/overcommit_memory").read_text() == "2\n"


@cache
def _heap_start() -> int:
    fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields_after_name[44])  # `start_brk` in proc(5).


def _heap() -> range:
    return range(_heap_start(), _libc().sbrk(c_size_t(0)))


def take_blocks(count: int | None) -> list[int]:
    """Allocate `count` untouched blocks in the heap, or with `None` as many as fit in it without growth.

    It gives fewer if glibc maps them elsewhere, as it does once the program has called `mallopt`.
    """
    blocks: list[int] = []
    heap_before, misses = _heap(), 0
    while len(blocks) != count and misses < 2:  # Freeing the first miss teaches glibc to use the heap.
        block = _libc().malloc(c_size_t(BLOCK_BYTES)) or 0
        if block + BLOCK_BYTES in (heap_before if count is None else _heap()):
            blocks.append(block)
        else:
            free([block])
            misses += 1
    return blocks


def free(blocks: list[int]) -> None:
    """Free blocks from `take_blocks`."""
    for block in blocks:
        _libc().free(c_void_p(block))


def trim() -> None:
    """Give the pages of all free memory back to the kernel."""
    _libc().malloc_trim(c_size_t(0))


def use_huge_pages(on: bool) -> None:
    """Ask for huge pages in the heap, or stop asking, on a system that gives them only on request."""
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if os.access(mode, os.R_OK) and "[madvise]" in mode.read_text():
        heap, advice = _heap(), mmap.MADV_HUGEPAGE if on else mmap.MADV_NOHUGEPAGE
        _libc().madvise(c_void_p(heap.start), c_size_t(len(heap)), c_int(advice))


def allocated_bytes() -> int:
    """The bytes that have been allocated and not freed. This walks glibc's lists of free memory."""
    statistics = _libc().mallinfo2()
    return int(statistics.uordblks + statistics.hblkhd)


def resident_bytes(statm: int) -> int:
    """The process's memory in RAM, without mapped files and shared memory, from its open /proc/self/statm."""
    _, resident, shared, *_ = os.pread(statm, 256, 0).split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def installed_bytes() -> int:
    """The machine's RAM."""
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def page_faults() -> int:
    """How many pages the kernel has had to map for this process so far."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
