import pytest

from rollcage.diagnose.causes import shared_memory
from rollcage.diagnose.context import FailureContext
from rollcage.records.failure import Failure


@pytest.mark.parametrize(
    ("error", "suggested"),
    [
        ("unable to write to file </torch_1_2_0>: No space left on device (28)", True),
        ("unable to allocate shared memory(shm) for file </torch_1_2_0>: Resource temporarily unavailable (11)", True),
        ("unable to mmap 64 bytes from file </torch_1_2_0>: Cannot allocate memory (12)", False),
    ],
)
def test_each_torchs_words_for_a_full_dev_shm_are_known(error, suggested):
    failure = Failure(kind="exception", stage="send", message=f"RuntimeError: {error}")
    assert shared_memory.suggests(FailureContext(incident=failure.incident(), failure=failure)) == suggested
