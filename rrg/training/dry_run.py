"""What a stage would cost, from a few of its steps on a few of its studies."""

import statistics
from collections.abc import Callable, Iterable
from timeit import repeat, timeit

from tqdm import tqdm

from mpo import MPO
from rrg.data.studies import Dataset
from rrg.training.batches import Batch, Data
from rrg.training.fitting import FAMILIAR_IMAGES, fit_familiarity
from rrg.training.monitor import peak_gigabytes
from rrg.training.selection import Schedule

STEPS, STUDIES = 8, 256  # the first two steps warm up


def estimate(
    begin: Callable[[], object],
    update: Callable[[Batch], object],
    validate: Callable[[], object],
    batches: Iterable[Batch],
    model: MPO,
    data: Data,
    dataset: Dataset,
    schedule: Schedule,
) -> str:
    """`data` is the sample, and `dataset` the whole."""
    cold, warm = repeat(lambda: [*data.train.images.in_order(16), *data.val.images.in_order(16)], number=1, repeat=2)
    sampled = len(data.train.labels) + len(data.val.labels)
    decoding = (
        max(0, cold - warm) * (schedule.studies + len(dataset.splits["val"])) / sampled
    )  # of images that are kept
    first, steps = decoding + timeit(begin, number=1), iter(batches)
    step = statistics.mean([timeit(lambda: update(next(steps)), number=1) for _ in range(STEPS)][2:])
    validation = timeit(validate, number=1) * len(dataset.splits["val"]) / len(data.val.labels)
    validations = sum(map(schedule.is_regular, range(1, schedule.steps))) + 1 + ("earlier" in model.origin)
    if model.familiarity:  # it is fitted for each checkpoint that is kept
        fit = timeit(lambda: fit_familiarity(model, [data.train.images], data.val.images), number=1)
        images = sum(min(FAMILIAR_IMAGES, len(dataset.splits[split])) for split in ("train", "val"))
        validation += fit * images / sampled
    hours = (first + schedule.steps * step + validations * validation) / 3600

    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    moments = 2 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    example = data.train.images.full_batch([0])[1]
    cache = example.nbytes * (schedule.studies + len(dataset.splits["val"])) if example.ndim == 3 else 0
    return "\n".join(
        [
            f"updates      {schedule.steps:,} of {schedule.batch} studies, at {step:.2f} s each",
            f"validations  {validations:,}, at {validation:.0f} s each",
            f"hours        {hours:.3f}, unless --patience stops it "
            "sooner, and without labelling the reports or filling the feature cache",
            f"peak memory  {peak_gigabytes():.1f} GB on the {model.device.type}",
            f"disk         {tqdm.format_sizeof(4 * weights + moments + cache, 'B')}",
        ]
    )
