"""The pool's answers. Functions import torch where they run, which keeps it out of this process."""

import os
import signal
import subprocess
import threading
import time

import pytest

from refshard.errors import InputError, RefshardError, UnavailableError
from refshard_sim.ranks import Pool, shared_pool
from refshard_sim.ranks.processes import dump_stacks
from refshard_sim.ranks.progress import Progress, all_stranded, in_step


def rank():
    return int(os.environ["RANK"])


def total(value=1):
    import torch

    tensor = torch.tensor([value])
    torch.distributed.all_reduce(tensor)
    return tensor.item()


def kinds(outcome):
    return {failure.rank: failure.kind for failure in outcome.failures}


@pytest.fixture
def pool():
    pool = shared_pool(4)
    yield pool
    assert pool.run(total).unwrap() == [4] * 4


def test_values_and_output_come_by_rank(pool):
    offset = 10

    def speak(scale):
        print("python", rank())
        os.write(2, b"native\n")
        return total(rank()) * scale + offset + rank()

    outcome = pool.run(speak, 2)
    assert outcome.ok and outcome.values == [22, 23, 24, 25]
    assert outcome.output == [f"python {r}\nnative\n" for r in range(4)]
    assert pool.run(rank).output == [""] * 4


def test_ranks_stay_warm_when_each_raises_by_itself_however_late(pool):
    def refuse():
        total()
        time.sleep(0.2 * rank())
        raise ValueError("no")

    pids = pool.run(os.getpid).unwrap()
    outcome = pool.run(refuse)
    assert kinds(outcome) == dict.fromkeys(range(4), "error")
    assert {(failure.error_type, failure.message) for failure in outcome.failures} == {("ValueError", "no")}
    assert pool.run(os.getpid).unwrap() == pids


@pytest.mark.parametrize("waits_in", ["collective", "new group", "chain of subgroups"])
def test_an_error_strands_the_ranks_that_wait_for_it(pool, waits_in, monkeypatch):
    monkeypatch.setattr("refshard_sim.ranks.call._PATIENCE_SECONDS", 1e9)

    def fail_on_one():
        import torch.distributed as dist

        mesh = dist.init_device_mesh("cpu", (2, 2))
        if rank() == 2:
            raise KeyError("only here")
        if waits_in == "collective":
            total()
        elif waits_in == "new group":
            dist.new_group()
        else:
            dist.barrier(mesh.get_group(0))
            dist.barrier(mesh.get_group(1))

    outcome = pool.run(fail_on_one)
    assert kinds(outcome) == {0: "stranded", 1: "stranded", 2: "error", 3: "stranded"}
    assert "in fail_on_one" in outcome.failures[0].traceback
    with pytest.raises(RefshardError, match=r"(?s)^rank 2 raised KeyError.*raise KeyError.*stranded"):
        outcome.unwrap()


def test_a_rank_that_needs_nobody_still_gives_its_value(pool):
    outcome = pool.run(lambda: 1 / rank())
    assert outcome.values == [None, 1, 1 / 2, 1 / 3] and kinds(outcome) == {0: "error"}


def test_a_crash_names_the_signal_and_the_line(pool):
    def crash():
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        total()

    outcome = pool.run(crash)
    assert kinds(outcome) == {0: "stranded", 1: "crash", 2: "stranded", 3: "stranded"}
    assert "SIGSEGV" in outcome.failures[1].message and "os.kill" in outcome.failures[1].traceback


def test_a_hang_gives_each_stack(pool):
    def hang():
        if rank() == 0:
            time.sleep(600)
        total()

    pool.run(total)
    outcome = pool.run(hang, timeout=2)
    assert kinds(outcome) == dict.fromkeys(range(4), "hang")
    assert "time.sleep(600)" in outcome.failures[0].traceback and "all_reduce" in outcome.failures[1].traceback


def test_a_dump_reads_no_thread_but_the_main_one(pool):
    """Reading one that runs, as a rank's does when it has just answered a probe, crashes the rank now and then."""
    with pool._lock:  # Idle ranks would be paused.
        assert min(pool.run(threading.active_count).unwrap()) > 1
        dump_stacks(pool._ranks.processes)
        dumps = [process.stack_file.read_text() for process in pool._ranks.processes]
    assert [(dump.count("most recent call first"), " in serve\n" in dump) for dump in dumps] == [(1, True)] * 4


@pytest.mark.parametrize("mess", ["stray collective", "destroyed group", "killed while idle"])
def test_a_mess_does_not_reach_the_next_call(pool, mess):
    def leave():
        import torch

        if mess == "destroyed group":
            torch.distributed.destroy_process_group()
        elif mess == "stray collective" and rank() == 0:
            torch.distributed.all_reduce(torch.tensor([100]), async_op=True)
        return os.getpid()

    pids = pool.run(leave).unwrap()
    if mess == "killed while idle":
        os.kill(pids[1], signal.SIGKILL)
        pool._ranks.processes[1].connection.poll(60)
    assert pool.run(total).unwrap() == [4] * 4


def test_sends_and_receives_keep_the_ranks(pool):
    def send():
        import torch

        if rank() < 2:
            (torch.distributed.recv if rank() else torch.distributed.send)(torch.ones(1), 1 - rank())
        return os.getpid()

    assert pool.run(send).unwrap() == pool.run(os.getpid).unwrap()


def test_idle_ranks_are_paused_and_wake_for_the_next_call(pool):
    pids = pool.run(os.getpid).unwrap()
    deadline = time.monotonic() + 60
    while not subprocess.check_output(["ps", "-o", "stat=", "-p", str(pids[-1])], text=True).strip().startswith("T"):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert pool.run(lambda: total() and os.getpid()).unwrap() == pids


def test_ranks_draw_their_own_random_numbers(pool):
    pool.restart()
    assert len(set(pool.run(lambda: __import__("torch").rand(1, dtype=float).item()).unwrap())) == 4


def test_what_cannot_be_pickled_is_reported(pool):
    with pytest.raises(InputError, match="picklable"):
        pool.run(print, (n for n in range(3)))
    assert {failure.error_type for failure in pool.run(lambda: (n for n in range(3))).failures} == {"TypeError"}


def test_two_pools_run_side_by_side(pool):
    results = []
    with Pool(3) as other:
        thread = threading.Thread(target=lambda: results.append(other.run(total).unwrap()))
        thread.start()
        assert pool.run(total).unwrap() == [4] * 4
        thread.join()
    assert results == [[3] * 3]


def test_cuda_runs_or_says_why_not(pool):
    with Pool(2, device="cuda") as cuda:
        if pool.run(lambda: __import__("torch").cuda.is_available()).unwrap()[0]:
            assert cuda.run(total).unwrap() == [2, 2]
        else:
            with pytest.raises(UnavailableError, match="cannot run on the device 'cuda'"):
                cuda.run(total)


@pytest.mark.parametrize("arguments", [(0,), (65,), (2.0,), (2, "gpu"), (2, "cpu", "gloo", 0)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(InputError):
        Pool(*arguments)


def test_a_rank_that_is_merely_behind_is_not_stranded():
    failed, behind, ahead = (Progress({"0": count}, 1) for count in (2, 1, 3))
    assert all_stranded({1: ahead}, [failed]) and not all_stranded({1: ahead, 2: behind}, [failed])
    assert in_step([failed, failed]) and not in_step([failed, ahead])
