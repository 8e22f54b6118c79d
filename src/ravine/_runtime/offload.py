"""State that lies in host memory while its weights are on a device.

A Triton kernel reads and writes pinned memory in place, so that its transfers overlap in both directions and
it needs no buffer. The eager back end works on copies, of a bounded number of elements at a time.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from ravine._backends.interface import Active, Array, Tensors
from ravine._compiler.program import Stage
from ravine._runtime.bucket import Bucket


@contextlib.contextmanager
def copied_to_device(bucket: Bucket, stage: Stage, operands: list[Array], active: Active) -> Iterator[None]:
    """Puts copies in the place of the offloaded operands, and afterwards writes back those that
    were stored."""
    layout, written = bucket.members[0].layout, []
    kept = {array.name: array for array in bucket.program.arrays}
    for index, array in enumerate(kept.get(each.name) for each in stage.arrays):
        if array and layout.device_of(array) != bucket.device:
            on_host = operands[index].select(active.indices)
            copies = [each.to(bucket.device, non_blocking=layout.is_pinned(array)) for each in on_host]
            pointers = np.zeros(len(bucket.members), np.int64)
            pointers[list(active.indices)] = [each.data_ptr() for each in copies]
            operands[index] = Tensors(copies, pointers, active.indices)
            if index in stage.kernel.targets("store"):
                written += [(*pair, layout.is_pinned(array)) for pair in zip(on_host, copies, strict=True)]
    yield
    for target, copy, is_pinned in written:
        target.copy_(copy, non_blocking=is_pinned)
