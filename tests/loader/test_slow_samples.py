import pytest

import rollcage
from rollcage import DataLoader, Policy
from tests.datasets import Passing, segfault, unreadable
from tests.support import eventually

pytestmark = pytest.mark.processes


class WaitsForTheRest:
    """Sample 5 loads only once the loop has had all the others, and then calls `after`."""

    def __init__(self, folder, after):
        self.folder, self.after = folder, after

    def __len__(self):
        return 40

    def __getitem__(self, index):
        with open(self.folder / "loaded", "a") as loaded:
            loaded.write(f"{index}\n")
        if index == 5:
            assert eventually((self.folder / "all others arrived").exists)
            self.after()
        return index


@pytest.mark.parametrize("ending", ["loads", "crashes", "is rejected"])
def test_out_of_order_one_slow_sample_holds_up_no_other_batch(ending, tmp_path):
    after = {"loads": int, "crashes": Passing(segfault, tmp_path), "is rejected": unreadable}[ending]
    policy = Policy(skip_exceptions=OSError, on_bad_sample="skip")
    options = {"num_workers": 2, "prefetch_factor": 3, "in_order": False, "persistent_workers": True, "policy": policy}
    loader, arrived = DataLoader(WaitsForTheRest(tmp_path, after), **options), []
    for batch in loader:
        arrived.append(int(batch))
        if len(arrived) == 39:
            (tmp_path / "all others arrived").touch()
    others = [index for index in range(40) if index != 5]
    assert (sorted(arrived[:39]), arrived[39:]) == (others, [] if ending == "is rejected" else [5])
    assert len(rollcage.incidents()) == (ending != "loads")
    if ending == "loads":
        assert sorted(map(int, (tmp_path / "loaded").read_text().split())) == list(range(40))
    dispatcher = loader._iterator._dispatcher
    first_epoch_ends = next(dispatcher._serials)  # On a busy machine the second epoch may withdraw tasks of its own.
    assert sorted(map(int, loader)) == sorted(arrived)
    assert [serial for worker in dispatcher.workers for serial in worker._withdrawn if serial < first_epoch_ends] == []
