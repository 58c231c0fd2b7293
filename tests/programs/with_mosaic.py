import ctypes
import itertools
import sys

from comparing import ARMED, die_if_armed, error_of, run_cases, with_rollcage
from streaming import MDSWriter, StreamingDataLoader, StreamingDataset

import rollcage


class Rows(StreamingDataset):
    damaged = None

    def __getitem__(self, index):
        row = super().__getitem__(index)["id"]
        die_if_armed() if row == 30 else None
        return ctypes.string_at(0) if row == self.damaged else row


def build(folder, damaged=None):
    """Mosaic allows one dataset for each folder."""
    with MDSWriter(out=folder, columns={"id": "int"}) as writer:
        for number in range(60):
            writer.write({"id": number})
    rows = Rows(local=folder, batch_size=2, shuffle=True, shuffle_seed=0)
    rows.damaged = damaged
    return StreamingDataLoader(rows, batch_size=2, num_workers=2)


def resumes():
    def in_two_parts(name):
        first, second = build(f"{name}-first"), build(f"{name}-second")
        batches = list(itertools.islice(first, 7))
        second.load_state_dict(first.state_dict())
        return [batch.tolist() for batch in itertools.chain(batches, second, second)]

    expected = in_two_parts("plain")
    assert sorted(itertools.chain(*expected[:30])) == list(range(60))
    assert with_rollcage(lambda: in_two_parts("protected")) == expected


def stops(fault):
    def check():
        ARMED.touch() if fault == "kill" else None
        rows, error = error_of(build("rows", damaged=30 if fault == "crash" else None))
        assert len(set(rows)) == len(rows) and "begin each epoch together at a barrier" in str(error), error
        assert not error.incident.bad_samples

    with_rollcage(check, rollcage.Policy(on_bad_sample="skip"))


if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
