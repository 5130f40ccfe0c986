"""Live weights among threads, tasks, signals and forks. A limit on time only catches a hang."""

import asyncio
import contextlib
import copy
import fcntl
import gc
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pt2kit
import pytest
import torch
from harness import Bag, archive, checkpoint

PATIENCE = 30


@pytest.fixture
def weights():
    archive(Bag({"a": torch.zeros(4)}))
    checkpoint({"a": torch.ones(4)}, "step")
    return pt2kit.load("in.pt2")


def value_in(weights):
    return numpy.from_dlpack(weights["a"])[0]


def begin(work, *args):
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


def finish(thread):
    thread.join(PATIENCE)
    assert not thread.is_alive()


@contextlib.contextmanager
def lease_on_another_thread(weights):
    taken, done = threading.Event(), threading.Event()

    def hold():
        with weights.lease():
            taken.set()
            done.wait()

    holder = begin(hold)
    taken.wait()
    try:
        yield
    finally:
        done.set()
        finish(holder)


@contextlib.contextmanager
def waiting_commit(weights):
    prepared = weights.prepare("step")
    with lease_on_another_thread(weights):
        committer = begin(weights.commit, prepared)
        committer.join(0.2)
        yield
    finish(committer)


@contextlib.contextmanager
def ctrl_c():
    timer = threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_a_lease_that_waits(weights):
    with waiting_commit(weights), ctrl_c(), weights.lease():
        pytest.fail("it overtook the commit")
    finish(begin(weights.apply_delta, "step"))


def test_ctrl_c_stops_a_commit_that_waits_and_it_may_be_tried_again(weights):
    prepared = weights.prepare("step")
    with lease_on_another_thread(weights):
        with ctrl_c():
            weights.commit(prepared)
        with weights.lease():
            assert value_in(weights) == 0
    weights.commit(prepared)
    assert value_in(weights) == 1


def test_ctrl_c_stops_a_load_and_leaves_nothing_open(weights):
    before = os.listdir("/proc/self/fd")
    with open("in.pt2") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with ctrl_c():
            pt2kit.load("in.pt2")
    assert os.listdir("/proc/self/fd") == before


def test_a_lease_that_is_never_left_ends_with_its_object(weights):
    weights.lease().__enter__()
    gc.collect()
    finish(begin(weights.apply_delta, "step"))


def test_a_lease_may_end_on_another_thread(weights):
    def stream():
        with weights.lease():
            yield

    answer = stream()
    next(answer)
    finish(begin(answer.close))
    weights.apply_delta("step")
    assert value_in(weights) == 1


def test_a_lease_decorates_a_function(weights):
    with pytest.raises(pt2kit.Error, match="holds a lease"):
        weights.lease()(weights.apply_delta)("step")


def test_overlapping_tasks_let_a_commit_through(weights):
    async def client():
        seen = 0
        while not seen:
            async with weights.lease():
                seen = value_in(weights)
                await asyncio.sleep(0.01)
                async with weights.lease():
                    assert value_in(weights) == seen

    async def serve():
        # One worker, which the commit takes: a lease that needed the executor would never come.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        clients = []
        for _ in range(4):
            clients.append(asyncio.create_task(client()))
            await asyncio.sleep(0.003)
        await asyncio.wait_for(asyncio.gather(asyncio.to_thread(weights.apply_delta, "step"), *clients), PATIENCE)

    asyncio.run(serve())


def test_a_task_that_gives_up_waiting_holds_nothing(weights):
    async def request():
        async with weights.lease():
            return value_in(weights)

    async def serve():
        with waiting_commit(weights):
            patient = asyncio.create_task(request())
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(request(), 0.05)
        assert await patient == 1

    asyncio.run(serve())
    finish(begin(weights.apply_delta, "step"))


def test_the_plain_form_is_refused_where_it_overlaps_another_tasks(weights):
    @weights.lease()
    def call():
        return "answer"

    async def request():
        with weights.lease():
            await asyncio.sleep(0.01)

    async def serve():
        await request()
        first = asyncio.create_task(request())
        await asyncio.sleep(0)
        assert call() == "answer"
        with pytest.raises(pt2kit.Error, match="async with"):
            await request()
        await first

    asyncio.run(serve())


def fork(work):
    if child := os.fork():
        return child
    status = 1
    try:
        signal.alarm(PATIENCE)
        status = int(not work())
    finally:
        os._exit(status)


def test_a_child_does_not_wait_for_its_parents_threads(weights):
    def work():
        with weights.lease():
            before = value_in(weights)
        weights.apply_delta("step")
        return (before, value_in(weights)) == (0, 1)

    with waiting_commit(weights):
        assert os.waitpid(fork(work), 0)[1] == 0
        assert value_in(weights) == 0


def test_a_child_does_not_inherit_the_lock_of_a_load(weights):
    def is_locked():
        with open("in.pt2") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    archive(Bag({"a": torch.zeros(20_000_000)}))
    for _ in range(100):
        loader = begin(pt2kit.load, "in.pt2")
        while loader.is_alive() and not is_locked():
            pass
        child = fork(lambda: time.sleep(PATIENCE))
        was_loading = is_locked()
        finish(loader)
        try:
            assert not is_locked()
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        if was_loading:
            return
    pytest.fail("no fork fell inside a load")


def test_handles_are_not_pickled_or_copied_into_danger(weights):
    for thing in (weights, weights["a"], weights.prepare("step")):
        for duplicate in (pickle.dumps, copy.deepcopy):
            with pytest.raises(TypeError, match="cannot be pickled"):
                duplicate(thing)
    twin = copy.copy(pt2kit.load("in.pt2")["a"])
    gc.collect()
    assert pickle.loads(pickle.dumps(torch.from_dlpack(twin))).tolist() == [0] * 4


def test_an_error_keeps_its_kind_between_processes():
    with pytest.raises(pt2kit.Error) as caught:
        pt2kit.load(Path("absent.pt2"))
    assert pickle.loads(pickle.dumps(caught.value)).kind == "not_found"
