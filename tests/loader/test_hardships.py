"""Workers that write to rollcage's descriptors, and templates that die. The soak causes the same faults at random."""

import os
import pickle
import random
import signal
import struct

import psutil
import pytest
import torch.utils.data as stock

import rollcage
from rollcage import Policy, WorkerError
from rollcage.capture.handler import REPORT_SIGNAL
from rollcage.transport.channel import Channel, Garbled, framed, socket_pair
from rollcage.worker import status_page
from tests.datasets import Augmented, Passing, Pids, Stream, hang, hard_exit, sigkill
from tests.marks import thorough
from tests.soak import family, traps
from tests.soak.one_round import unprivileged
from tests.support import epochs, eventually, frozen, processes_of, run_program, seed_everything


def scribbling(kind, then, seed=0):
    def fault():
        traps.scribble(kind, random.Random(seed))
        then()

    return fault


@pytest.mark.processes
@pytest.mark.parametrize("dataset", [Augmented, Stream])
@pytest.mark.parametrize("kind", traps.SCRIBBLES)
def test_whatever_a_worker_scribbles_before_it_dies_the_batches_are_the_same(kind, dataset, tmp_path):
    expected = epochs(stock.DataLoader(dataset(), 2, num_workers=2))
    for seed, index in enumerate([0, 9, 12]):
        (folder := tmp_path / str(seed)).mkdir()
        fault = Passing(scribbling(kind, sigkill, seed), folder)
        assert epochs(rollcage.DataLoader(dataset(24, [index], fault), 2, num_workers=2)) == expected
    assert [incident.action for incident in rollcage.incidents()] == ["retried"] * 3


@pytest.mark.processes
def test_a_worker_that_writes_nonsense_and_lives_on_is_replaced_and_not_called_killed(tmp_path):
    fault = Passing(scribbling("bytes", lambda: None), tmp_path)
    survived = epochs(rollcage.DataLoader(Augmented(24, [9], fault), 2, num_workers=2))
    assert survived == epochs(stock.DataLoader(Augmented(), 2, num_workers=2))
    (incident,) = rollcage.incidents()
    assert (incident.kind, incident.signal) == ("exit", None)
    assert "wrote nonsense to its socket" in incident.message


def test_a_stray_write_in_the_middle_of_a_message_is_not_taken_for_its_data():
    whole = framed(pickle.dumps(bytes(1000)) + bytes(8))  # Shifted by a few bytes, it could still be unpickled.
    theirs, ours = socket_pair()
    with theirs, ours:
        theirs.sendall(whole[:500] + b"log\n" + whole[500:])
        (channel := Channel(ours)).read(wait=True)
        with pytest.raises(Garbled):
            channel.take()


@pytest.mark.processes
def test_a_wiped_status_page_does_not_hide_a_hang(tmp_path):
    dataset = Augmented(4, [0], Passing(scribbling("zeros", hang), tmp_path))
    assert len(list(rollcage.DataLoader(dataset, num_workers=1, policy=Policy(hang_timeout=0.4)))) == 4
    assert [incident.kind for incident in rollcage.incidents()] == ["hang"]


@pytest.mark.processes
def test_a_stray_number_on_the_status_page_withdraws_no_task():
    def stray():
        descriptor = next(number for number, target in family.descriptors("self").items() if "rollcage-notes" in target)
        os.pwrite(descriptor, struct.pack("q", 1 << 40), 8 * status_page.WITHDRAWN)

    assert len(list(rollcage.DataLoader(Stream(8, [2], stray), num_workers=1, timeout=30))) == 8


class Tap(stock.IterableDataset):
    """Each item can be had only once."""

    def __init__(self, pipe, fault):
        self.pipe, self.fault = pipe, fault

    def __iter__(self):
        yield os.read(self.pipe, 1)
        self.fault()
        yield os.read(self.pipe, 1)


@pytest.mark.processes
def test_a_wiped_status_page_does_not_hide_that_a_stream_has_lost_a_sample(tmp_path):
    read_end, write_end = os.pipe()
    with open(read_end), open(write_end, "wb", buffering=0) as source:
        source.write(b"abcd")
        with pytest.raises(WorkerError, match="replaying it gave other batches"):
            list(rollcage.DataLoader(Tap(read_end, Passing(scribbling("zeros", sigkill), tmp_path)), 2, num_workers=1))


def templates_of(batches):
    return [template._process.pid for template in list(batches._dispatcher._pool._launcher._templates)]


@pytest.mark.processes
def test_a_spare_takes_over_from_each_template_that_is_killed(monkeypatch):
    monkeypatch.setattr("rollcage.supervisor.fork_launcher.SPARE_AFTER_SECONDS", 0)
    (expected,) = epochs(stock.DataLoader(Augmented(), num_workers=1))
    seed_everything(0)
    batches, seen = iter(rollcage.DataLoader(dataset := Augmented(), num_workers=1)), []
    dataset.offset = 1000
    for target in (0, 1, 0, 0):  # The one in use, or the spare.
        seen += [frozen(next(batches)) for _ in range(4)]
        assert eventually(lambda: len(templates_of(batches)) == 2)
        in_use, spare = map(psutil.Process, templates_of(batches))
        # It has none of the two for each worker, or they would add up.
        assert eventually(lambda in_use=in_use, spare=spare: spare.num_fds() == in_use.num_fds() - 2)
        os.kill(pid := templates_of(batches)[target], signal.SIGKILL)
        os.kill(processes_of(batches)[0].pid, signal.SIGSEGV)
        assert eventually(lambda pid=pid: pid not in templates_of(batches))
    assert [*seen, *map(frozen, batches)] == expected
    assert [(incident.kind, incident.signal) for incident in rollcage.incidents()] == [("crash", "SIGSEGV")] * 4


@pytest.mark.processes
def test_without_a_spare_workers_outlive_their_template_but_are_not_replaced_from_a_changed_process(monkeypatch):
    monkeypatch.setattr("rollcage.supervisor.fork_launcher.SPARE_AFTER_SECONDS", 1e9)
    batches = iter(rollcage.DataLoader(Pids(), num_workers=1))
    worker = psutil.Process(next(batches)[1].item())
    worker.parent().kill()
    assert [next(batches)[0].item() for _ in range(10)] == list(range(1, 11))
    worker.kill()
    with pytest.raises(WorkerError, match="the process that workers are forked from was killed"):
        list(batches)


def run_under_limits(*arguments):
    if not os.getuid() and not unprivileged():
        pytest.skip("no limit binds root")
    return run_program(*arguments, prefix=unprivileged())


@pytest.mark.processes
def test_a_failed_fork_leaves_no_descriptor_open():
    assert run_under_limits("stray_pipes.py").stdout == "0\n"


@pytest.mark.processes
@pytest.mark.parametrize("method", ["fork", thorough("spawn")])
def test_an_epoch_begins_once_the_system_has_processes_to_give_again(method):
    result = run_under_limits("no_forks.py", method)
    assert result.stdout == "[0, 1, 2, 3]\n", result.stderr
    assert "cannot start its workers" in result.stderr


class Arrives(Augmented):
    """Calls `fault` as it is unpickled."""

    def __setstate__(self, state):
        vars(self).update(state)
        if self.offset:
            self.fault()


@pytest.mark.processes
def test_under_forkserver_an_exit_at_the_start_of_a_later_epoch_is_not_blamed_on_the_script(tmp_path):
    dataset = Arrives(2, fault=Passing(hard_exit, tmp_path))
    loader = rollcage.DataLoader(dataset, num_workers=1, multiprocessing_context="forkserver")
    assert len(list(loader)) == 2
    dataset.offset = 1
    assert len(list(loader)) == 2
    assert [(incident.stage, incident.action) for incident in rollcage.incidents()] == [("init", "retried")]


@pytest.mark.processes
def test_the_signal_that_asks_for_a_report_ends_a_worker_when_the_users_own_code_sends_it():
    batches = iter(rollcage.DataLoader(Pids(), num_workers=1, timeout=60))
    os.kill(next(batches)[1].item(), REPORT_SIGNAL)
    assert len(list(batches)) == 39
    assert [(incident.kind, incident.signal) for incident in rollcage.incidents()] == [
        ("killed", f"signal {REPORT_SIGNAL}")
    ]


@pytest.mark.processes
@pytest.mark.parametrize("case", ["files opened at fork", "killed as it launches"])
def test_the_spare_takes_over_cleanly(case, tmp_path):
    result = run_program("template_deaths.py", case, cwd=tmp_path)
    assert result.stdout == "True ['killed']\n", result.stderr


@pytest.mark.processes
def test_a_worker_whose_status_went_with_its_template_is_not_said_to_have_been_killed(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("rollcage.supervisor.fork_launcher.SPARE_AFTER_SECONDS", 0)
    dataset = Augmented(8, [6], Passing(hard_exit, tmp_path))
    batches = iter(rollcage.DataLoader(dataset, num_workers=1, policy=Policy(investigate="always")))
    assert eventually(lambda: len(templates_of(batches)) == 2)
    os.kill(pid := templates_of(batches)[0], signal.SIGKILL)
    assert eventually(lambda: pid not in templates_of(batches))
    assert len(list(batches)) == 8
    assert "worker 0 ended (status unknown) on sample 6" in caplog.text
    assert "external-kill" not in caplog.text.replace("Not external-kill", "")
