"""Measures page faults and memory for test_heap.py. Each case has a process, and so a heap, of its own."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import resource
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import psutil
import torch
import torch._dynamo  # The first optimizer would import it in every process.
from toys import Net, by_hand, loader, trainer

from treadle.utils import glibc, heap

MB = 2**20
LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p


def resident():
    return psutil.Process().memory_info().rss / MB


class Hungry(Net):
    """Each step fills and frees tensors that are too large for glibc to keep by itself."""

    def __init__(self, megabytes=lambda: 40, on_step=lambda index: None, fragments=False):
        super().__init__()
        self.megabytes, self.on_step, self.fragments, self.faults = megabytes, on_step, fragments, []

    def use_memory(self):
        before, size = glibc.page_faults(), self.megabytes() * MB
        tensors = []
        for _ in range(3):
            tensors.append(torch.ones(size, dtype=torch.uint8))
            if self.fragments:  # Leave a few bytes behind the tensor, so that its gap never joins the next.
                LIBC.realloc(ctypes.c_void_p(LIBC.malloc(size)), 16)
        self.faults.append(glibc.page_faults() - before)

    def loss(self, batch):
        self.use_memory()
        self.on_step(len(self.faults))
        return super().loss(batch)

    def predict_step(self, batch, batch_idx):
        return self.loss(batch)


def faults_in(stage="fit"):
    """The faults of each later step. The limit on memory is lifted, since a thread's timing decides on it."""
    model, heap._ALLOWED_EXTRA_BYTES = Hungry(), 2**40
    getattr(trainer(), stage)(model, loader(64))
    return model.faults[3:]


def with_variable(name, value):
    os.environ[name] = value
    return faults_in()


def with_mallopt():
    LIBC.mallopt(-3, MB)  # M_MMAP_THRESHOLD
    return faults_in()


def with_address_limit():
    resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))
    return faults_in()


def in_a_thread():
    with ThreadPoolExecutor() as pool:
        return pool.submit(faults_in).result()


def in_a_second_run():
    faults_in()
    return faults_in()


def after_a_nested_run():
    model = Hungry(on_step=lambda index: faults_in("validate") if index == 3 else None)
    trainer().fit(model, loader(80))
    return model.faults[4:]


def left_after(fails):
    """What the process holds after a run, and after a large tensor that follows it, beyond what it held."""
    trainer().fit(Net(), loader())
    before = resident(), threading.active_count(), psutil.Process().num_fds()
    model = Hungry(lambda: 100, on_step=lambda index: 1 / (index - 4) if fails else None)
    with contextlib.suppress(ZeroDivisionError):
        trainer().fit(model, loader(16))
    torch.ones(90 * MB, dtype=torch.uint8)
    after = resident(), threading.active_count(), psutil.Process().num_fds()
    return [now - then for now, then in zip(after, before, strict=True)]


def peak_with_growing_shapes(run):
    """No freed tensor leaves a gap that the next would fit in, so an unlimited heap would only grow."""
    run(Hungry(iter(range(60, 160, 10)).__next__, fragments=True), loader(40))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory_of_workers():
    """The resident memory of each epoch's worker. The second is forked while the run keeps its pages."""
    model, found = Hungry(lambda: 100), []
    model.on_step = lambda _: found.append(psutil.Process().children()[0].memory_info().rss / MB)
    trainer(max_epochs=2).fit(model, loader(16, num_workers=1))
    return found[0], found[4]


def share_of_ram_in_heap():
    """How large the heap gets on a machine where a dataset of small tensors has filled most of the RAM."""
    samples = [torch.ones(MB // 16, dtype=torch.uint8) for _ in range(6000)]
    ram, sizes = len(glibc._heap()) * 3 // 2, []
    glibc.installed_bytes = lambda: ram
    trainer().fit(Hungry(on_step=lambda _: sizes.append(len(glibc._heap()))), loader(16))
    del samples
    return max(sizes) / ram


def has_same_weights():
    model, expected = Hungry(), by_hand(Net(), loader())
    trainer().fit(model, loader())
    return all(map(torch.equal, model.parameters(), expected.parameters()))


CASES = {
    **{stage: partial(faults_in, stage) for stage in ("fit", "validate", "test", "predict")},
    "second run": in_a_second_run,
    "nested run": after_a_nested_run,
    "MALLOC_": partial(with_variable, "MALLOC_ARENA_MAX", "2"),
    "GLIBC_TUNABLES": partial(with_variable, "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
    "mallopt": with_mallopt,
    "address limit": with_address_limit,
    "thread": in_a_thread,
    "ended": partial(left_after, fails=False),
    "failed": partial(left_after, fails=True),
    "peak": partial(peak_with_growing_shapes, lambda model, data: trainer().fit(model, data)),
    "peak by hand": partial(peak_with_growing_shapes, by_hand),
    "workers": memory_of_workers,
    "share of RAM": share_of_ram_in_heap,
    "same weights": has_same_weights,
}


def run(name):
    torch.set_num_threads(1)
    return CASES[name]()


if __name__ == "__main__":
    results = {}
    for name in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results[name] = pool.submit(run, name).result()
    print(json.dumps(results))
