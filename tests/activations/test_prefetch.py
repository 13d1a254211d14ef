import threading

import pytest
from helpers import CPU

from isotrope.activations.prefetch import prefetched


def test_reads_ahead_in_order_within_its_depth_and_passes_errors_on():
    made, ahead = [], threading.Event()

    def items():
        for i in range(6):
            made.append(i)
            if i == 3:
                ahead.set()
            yield (i,)
        raise OSError("gone")

    stream = prefetched(items(), 3, CPU)
    assert next(stream) == (0,)
    assert ahead.wait(10)
    assert made == [0, 1, 2, 3]
    assert [next(stream)[0] for _ in range(5)] == [1, 2, 3, 4, 5]
    with pytest.raises(OSError, match="gone"):
        next(stream)
