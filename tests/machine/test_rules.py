"""Decisions over records, with no process."""

import hashlib
import os
import random

import pytest

from rollcage.machine import cgroups, checks, crash_patterns, installed, known, libraries, probe, sources
from rollcage.machine.comparison import compare
from rollcage.records.profile import Library, NotAProfile
from tests.machine.environments import Environment
from tests.machine.test_profiles import sample
from tests.records.test_store import incident

LIBRARY = "codec/libcodec.so"


def differences(bad, good):
    return compare(
        *({f"{side}{n}": p for n, p in enumerate(own)} for side, own in (("b", bad), ("g", good)))
    ).differences


def ranked(bad, good):
    return [difference.what for difference in differences(bad, good)]


def test_noise_and_what_a_good_machine_shares_are_hidden():
    bad = sample(
        host="other",
        memory={"total_bytes": sample().memory["total_bytes"] - 4096},
        environment={"CUDA_VISIBLE_DEVICES": "3"},
        system={"kernel": "5.4.0", "glibc": "2.31", "nvidia_driver": "550.54"},
    )
    assert ranked([bad], [sample(), sample(system={"kernel": "5.4.0"})]) == ["glibc"]
    assert ranked([bad, sample()], [sample()]) == []


def test_what_the_stack_passes_through_comes_first():
    changes = {"packages": {"codec": "0.9"}, "limits": {"open_files": 64}}
    assert ranked([sample(**changes)], [sample()]) == ["limit on open files", "package codec"]
    assert ranked([sample(**changes, crashed_in=[LIBRARY])], [sample()]) == ["package codec", "limit on open files"]


@pytest.mark.parametrize(
    ("intact", "start"), [(True, "Another build"), (None, "The same version"), (False, "A damaged install")]
)
def test_another_hash_is_called_damage_only_as_far_as_is_known(intact, start):
    bad = sample(libraries={LIBRARY: Library(sha256="0" * 64, package="codec", intact=intact)})
    (found,) = differences([bad], [sample()])
    assert found.note.startswith(start)


def test_hardware_errors_count_on_even_one_bad_machine():
    failing = sample(counters={"uncorrected_memory_errors": 2})
    failing = failing.with_results(checks.of(failing))
    assert (failing.findings[0].severity, failing.findings[0].check) == ("error", "hardware")
    assert ranked([failing, sample()], [sample()]) == ["finding hardware"]


def test_a_good_machines_corrected_error_does_not_hide_an_uncorrected_one():
    bad, good = (sample(counters={f"{kind}_memory_errors": 1}) for kind in ("uncorrected", "corrected"))
    bad, good = (profile.with_results(checks.of(profile)) for profile in (bad, good))
    assert ranked([bad], [good]) == ["finding hardware"]


def test_a_system_library_is_compared_across_versions_or_said_not_to_be():
    old, new = "libavcodec.so.58.54.100", "libavcodec.so.58.134.100"
    bad = sample(libraries={old: Library(sha256="0" * 64)}, crashed_in=[old], limits={"open_files": 64})
    first, _ = differences([bad], [sample(libraries={new: Library(sha256="1" * 64)})])
    assert (first.what, first.on_stack) == ("library libavcodec.so", True)
    assert first.good == {"g0": f"sha256 111111111111 of {new}"}
    (gap,) = compare({"b": bad}, {"g": sample()}).not_compared
    assert gap.startswith(f"{old}, which is on the crash's stack")


def test_a_shared_folder_does_not_put_all_its_packages_on_the_stack():
    files = {f"nvidia/{name}/lib.so": Library(sha256="0" * 64, package=name) for name in ("cublas", "nccl")}
    bad = sample(libraries=files, packages={"cublas": "1", "nccl": "1"}, crashed_in=["nvidia/nccl/lib.so"])
    found = differences([bad], [sample(libraries=files, packages={"cublas": "2", "nccl": "2"})])
    assert [(each.what, each.on_stack) for each in found] == [("package nccl", True), ("package cublas", False)]


def test_an_ample_limit_on_processes_ranks_below_a_version():
    bad = sample(limits={"processes": 96_000}, packages={"codec": "0.9"})
    assert ranked([bad], [sample(limits={"processes": 512_000})]) == ["package codec", "limit on processes"]


@pytest.mark.parametrize(("content", "severity"), [(b"cv", "note"), (b"cv-headless", "note"), (b"rot", "warning")])
def test_a_file_that_two_packages_install_is_damaged_only_if_it_fits_neither(tmp_path, monkeypatch, content, severity):
    environment = Environment(tmp_path / "env")
    for name in ("cv", "headless"):
        (tmp_path / "cv.so").write_bytes(b"cv" if name == "cv" else b"cv-headless")
        environment.install(name, "1", tmp_path / "cv.so")
    record = environment.site / "headless-1.dist-info" / "RECORD"
    record.write_text(record.read_text().replace("headless/", "cv/"))
    (environment.site / "cv" / "cv.so").write_bytes(content)
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(environment.site)])
        files = list(installed.native_files())
    profile = libraries.hashed(sample(findings=[]), files, seconds=60)
    assert [finding.severity for finding in profile.findings] == [severity]
    assert profile.libraries["cv/cv.so"].sha256 == hashlib.sha256(content).hexdigest()
    assert profile.libraries["cv/cv.so"].intact is (severity == "note")


def test_metadata_left_behind_by_an_earlier_version_is_ignored(tmp_path, monkeypatch):
    for version, written in (("1.0", 1), ("2.0", 3), ("3.0", 2)):
        (folder := tmp_path / f"codec-{version}.dist-info").mkdir()
        os.utime(folder, (written, written))
    monkeypatch.syspath_prepend(tmp_path)
    assert installed.versions()["codec"] == "2.0"


@pytest.mark.parametrize("amount", [10**400, float("nan")], ids=["huge", "nan"])
def test_a_senseless_amount_is_a_damaged_profile(tmp_path, amount):
    (path := tmp_path / "bad.json").write_text(sample(limits={"dev_shm_bytes": amount}).encode())
    with pytest.raises(NotAProfile, match="dev_shm_bytes is out of range"):
        sources.load([str(path)], [], tmp_path)


def test_a_build_that_pypi_lacks_needs_its_own_index():
    assert libraries.reinstall("torch", "2.4.0+cu121").endswith("+cu121, with the --index-url that it came from")


def test_an_import_error_does_not_carry_a_variables_value_into_the_profile(monkeypatch):
    monkeypatch.setenv("MADE_UP_TOKEN", "made-up\\secret")
    found = probe._failure("torch", 1, "Traceback\nValueError: bad token 'made-up\\\\secret'\n")
    assert found.seen == "Importing torch fails: ValueError: bad token '$MADE_UP_TOKEN'."


@pytest.mark.parametrize(("capabilities", "severity"), [("a80425fb", "warning"), ("a80465fb", "note")])
def test_the_locked_memory_limit_does_not_bind_with_cap_ipc_lock(monkeypatch, capabilities, severity):
    monkeypatch.setattr(checks.glob, "glob", lambda _: ["/dev/infiniband/uverbs0"])
    monkeypatch.setattr(checks, "text", lambda _: f"CapEff:\t00000000{capabilities}")
    profile = sample(findings=[], limits={"locked_memory_bytes": 1 << 16})
    found = profile.with_results(checks.of(profile)).findings
    assert [finding.severity for finding in found if finding.check == "locked-memory"] == [severity]


def test_usual_defaults_get_no_warning_and_what_was_not_read_is_listed():
    usual = sample(limits={"open_files": 1024, "cgroup_memory_bytes": 8 << 30, "cgroup_cpus": 1.5})
    usual = usual.with_results(checks.of(usual))
    checked = {"file-descriptors", "memory-limit", "cpu-quota"}
    assert {finding.check for finding in usual.findings} >= checked
    assert not {finding.check for finding in usual.concerns} & checked
    assert any("EDAC" in sentence for sentence in usual.not_checked)


@pytest.mark.parametrize(
    ("model", "microcode", "listed"),
    [
        ("13th Gen Intel(R) Core(TM) i9-13900K", "0x129", True),
        ("Intel(R) Core(TM) i7-14700", "0x123", True),
        ("13th Gen Intel(R) Core(TM) i9-13900K", "0x12b", False),
        ("13th Gen Intel(R) Core(TM) i9-13900K", "0xffffffff", False),
        ("13th Gen Intel(R) Core(TM) i9-13900K", "0x1", False),
        ("13th Gen Intel(R) Core(TM) i9-13900HX", "0x123", False),
        ("12th Gen Intel(R) Core(TM) i9-12900K", "0x123", False),
    ],
)
def test_a_known_fault_matches_only_its_own_hardware(model, microcode, listed):
    assert len(list(known.faults(sample(cpu={"model": model, "microcode": microcode})))) == listed


def test_a_known_pair_of_versions_needs_both():
    pairs = [("2.2.2+cu121", "2.0.0"), ("2.3.0a0", "2.0.0"), ("2.10.0", "2.0.0"), ("2.2.2", "1.26.4")]
    found = [list(known.faults(sample(packages={"torch": torch, "numpy": numpy}))) for torch, numpy in pairs]
    assert list(map(len, found)) == [1, 0, 0, 0]
    assert found[0][0].source.startswith("https://")


V2 = {
    "job/memory.max": 1 << 30,
    "job/memory.current": 1 << 30,
    "job/memory.stat": "inactive_file 1024\nactive_file 3072",
}
V2 |= {"job/step/memory.max": "max", "job/step/memory.events": "oom 5\noom_kill 2", "job/step/cpu.max": "150000 100000"}
V1 = {"memory.limit_in_bytes": 1 << 30, "memory.usage_in_bytes": 1 << 30, "memory.stat": "total_inactive_file 4096"}
V1 |= {"memory.oom_control": "oom_kill_disable 0\noom_kill 2", "cpu.cfs_quota_us": 150000, "cpu.cfs_period_us": 100000}
HIGH = {"job/memory.current": 1 << 29, "job/memory.high": 1 << 29}
HIDDEN_PARENT = {"memory.limit_in_bytes": (1 << 63) - 4096}
HIDDEN_PARENT |= {"memory.stat": f"hierarchical_memory_limit {1 << 30}\ntotal_inactive_file 4096"}


@pytest.mark.parametrize(
    ("groups", "mount", "files"),
    [
        ("0::/job/step", "/ {} rw shared:9 - cgroup2 cgroup2 rw", V2),
        ("0::/job/step", "/ {} rw - cgroup2 cgroup2 rw", V2 | HIGH),
        ("4:cpu,memory:/a", "/a {} ro - cgroup cgroup rw,cpu,memory", V1 | HIDDEN_PARENT),
        ("4:cpu,memory:/docker/a\n0::/", "/docker/a {} ro - cgroup cgroup rw,cpu,memory", V1),
    ],
)
def test_quotas_are_parsed_from_either_versions_files(tmp_path, groups, mount, files):
    for name, content in {"cgroup": groups, "mountinfo": "36 27 0:32 " + mount.format(tmp_path), **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert cgroups.quotas(tmp_path).items() >= {"cgroup_memory_bytes": 1 << 30, "cgroup_cpus": 1.5}.items()
    assert (cgroups.oom_kills(tmp_path), cgroups.spare_bytes(tmp_path)) == (2, 4096)
    assert cgroups.memory(tmp_path) == (files.get("job/memory.current", 1 << 30), 1 << 30)
    for quota, cores in ((500, 1), (100_000, 1), (150_000, min(2, len(os.sched_getaffinity(0))))):
        for file in [*tmp_path.rglob("cpu.max"), *tmp_path.rglob("cpu.cfs_quota_us")]:
            file.write_text(f"{quota} 100000" if file.name == "cpu.max" else str(quota))
        assert cgroups.usable_cores(tmp_path) == cores


def crashes(cpus, allowed=16, **fields):
    resources = {"allowed_cpus": allowed}
    return [incident(n, **{"cpu": cpu, "batch": n, "resources": resources, **fields}) for n, cpu in enumerate(cpus)]


def test_crashes_on_one_cpu_are_pointed_out_unless_something_else_explains_them():
    (lead,) = crash_patterns.leads(crashes([5] * 7 + [1, 9]))
    assert lead.startswith("7 of 9 unexplained crashes on h were on CPU 5")
    for explained in ({"allowed": 1}, {"allowed": 2}, {"batch": 3}, {"bad_samples": [1]}, {"kind": "killed"}):
        assert crash_patterns.leads(crashes([5] * 7, **explained)) == []


def test_crashes_at_random_are_almost_never_pointed_out():
    draws = random.Random(0)
    stores = [crashes(draws.choices(range(8), k=draws.randint(4, 30)), allowed=8) for _ in range(1000)]
    assert sum(bool(crash_patterns.leads(store)) for store in stores) <= 2


def test_one_host_is_pointed_out_only_among_others_of_the_same_job():
    ours = crashes([None] * 12, environment={"WORLD_SIZE": "32", "LOCAL_WORLD_SIZE": "8"})
    assert "on h, one of 4 hosts" in (lead := crash_patterns.leads(ours)[0])
    assert "all write to this store" in lead
    assert crash_patterns.leads([*crashes([None] * 30), incident(99, host="other", job="b")]) == []


@pytest.mark.processes
def test_a_working_directory_that_is_gone_is_not_taken_for_a_broken_torch(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    (trial := probe.Probe([])).finish()
    assert any("libtorch" in path for path in trial.loaded)
