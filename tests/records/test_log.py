import shutil
import statistics
import tracemalloc

import msgspec

import rollcage
from rollcage.records import incident_cache, log
from rollcage.records.store import Store
from tests.records.test_store import SAMPLES


def test_old_incidents_take_little_memory_and_come_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(incident_cache, "_MOST_KEPT", 250)
    shutil.copytree(SAMPLES / "incidents-v1", tmp_path / "incidents")
    keys = [object() for _ in range(300)]

    def incident(number, **changes):
        (sample,), _ = Store(tmp_path).load()
        return msgspec.structs.replace(sample, id=f"{number:08x}", samples=[keys[number]], **changes)

    def bytes_for_each(numbers):
        before = tracemalloc.get_traced_memory()[0]
        for number in numbers:
            log.keep(incident(number))
        return (tracemalloc.get_traced_memory()[0] - before) / len(numbers)

    tracemalloc.start()
    try:
        bytes_for_each(range(100))
        older = [bytes_for_each(range(first, first + 30)) for first in range(100, 250, 30)]
    finally:
        tracemalloc.stop()
    # Now and then Python allocates its table of interned strings anew, which looks like megabytes in one reading.
    assert statistics.median(older) < 1024
    for number in range(250, 300):
        log.keep(incident(number))
    log.keep(first := incident(0, action="raised"))
    assert rollcage.incidents() == [first, *map(incident, range(51, 300))]
