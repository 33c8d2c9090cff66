"""How the time and the memory that loading takes grow with a model's layers."""

import time
import tracemalloc

from harness import Row
from networks import images, residual_stack

import tilework as tw

#: As many layers as ResNet-50 has, and ten times as many.
BLOCKS = (16, 160)


def growth(options):
    """From `tw.load` to a finished plan, with the kernels compiled. A ratio of 1 is linear."""

    def plan(data):
        with tw.load(data, device=options.device) as model:
            model.prepare({"input": images(1).shape})

    def milliseconds(data):
        start = time.process_time()
        plan(data)
        return 1e3 * (time.process_time() - start)

    def megabytes(data):
        tracemalloc.start()
        plan(data)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak / 1e6

    models = [residual_stack(blocks).SerializeToString() for blocks in BLOCKS]
    plan(models[0])
    for case, unit, measure in (("CPU time", "ms", milliseconds), ("peak heap", "MB", megabytes)):
        small, large = map(measure, models)
        linear = small * BLOCKS[1] / BLOCKS[0]
        yield Row(f"{case} at ten times the layers", unit, large, "linear", linear, linear / large)
