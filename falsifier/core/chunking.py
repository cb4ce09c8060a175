"""Processes a batch in chunks that fit in memory."""

import re
from collections.abc import Callable
from dataclasses import dataclass

HOST_PIXELS, DEVICE_PIXELS = 1 << 22, 1 << 25
"""The maximum pixel count of a chunk of frames, which bounds their memory at any batch size."""

# cuDNN, cuBLAS, onnxruntime and the CUDA driver each raise an error of their own, or a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _]memory|alloc(ation)?_failed|(failed to|can't) allocate memory", re.IGNORECASE
)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@dataclass
class AdaptiveChunker:
    """Splits a batch into chunks of `size` rows. An out-of-memory error halves `size`, and the chunk is retried.

    >>> AdaptiveChunker(2).map_chunks(lambda part: "abcde"[part], 5)
    ['ab', 'cd', 'e']
    """

    size: int
    can_shrink: bool = True

    def map_chunks[Result](self, process_chunk: Callable[[slice], Result], count: int) -> list[Result]:
        """Return the results of `process_chunk` on consecutive slices of range(`count`). The last slice may end past
        `count`.
        """
        results: list[Result] = []
        start, size = 0, self.size
        while start < count:
            try:
                results.append(process_chunk(slice(start, start + size)))
            except Exception as error:
                if size == 1 or not (self.can_shrink and is_out_of_memory(error)):
                    raise
                size //= 2  # the retry follows this block, once the traceback has released its tensors
            else:
                start, self.size = start + size, size
        return results
