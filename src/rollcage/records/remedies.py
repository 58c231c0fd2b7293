"""Words the changes that mend silently wrong data. `rollcage check` and the warnings of a running job share them."""

from __future__ import annotations

GLOBAL_GENERATORS = (
    "the global generator of `random`",
    "NumPy's global generator",
    "torch's global generator",
)
"""These name the generators whose states come first in a `RandomState`, in that order."""


def for_generator(seeding: str | None, where: str | None = None) -> str:
    """Return how to give each worker and epoch its own draws.

    `seeding` is a statement that uses `info.seed`, and `where` is a clause that explains another name in it.
    """
    if seeding is None:
        return (
            "Take its seed from `torch.utils.data.get_worker_info().seed`, which differs for each worker and epoch. "
            "The three global generators need no seeding at all, because the loader does that."
        )
    return (
        f"Seed it in the loader's worker_init_fn: `info = torch.utils.data.get_worker_info(); {seeding}`"
        f"{f', where {where}' if where else ''}. That seed differs for each worker and epoch."
    )


def for_unsplit_stream(dataset: object) -> str:
    if str(type(dataset).__module__).partition(".")[0] == "webdataset":
        return "Give WebDataset `workersplitter=wds.split_by_worker`, or put that stage after the list of shards."
    return (
        f"Have {type(dataset).__name__}.__iter__ yield only its worker's share: with `info = torch.utils.data."
        "get_worker_info()`, take `itertools.islice(records, info.id, None, info.num_workers)`, or divide the files "
        "in that way. Divide them before any shuffle."
    )


def for_shared_file(holder: str | None) -> str:
    place = "open the file" if holder is None else f"open {holder}"
    return (
        f"Keep only the path in __init__, and {place} in each worker: in __iter__, on first use in __getitem__, or "
        "in worker_init_fn. Reading with os.pread or mmap is safe too."
    )


def for_stale_attribute(attribute: str) -> str:
    return (
        f"Set persistent_workers=False, or keep {attribute} in shared memory, such as a `multiprocessing.Value` or a "
        "tensor after `share_memory_()`, and change it in place."
    )
