"""fastconv as one part of a process: threads, forks, other libraries, signals and limits."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
from processes import run_python
from systems import linux_only, posix_only

import fastconv as fc

# A call that is large enough to start the pool, and a check that it still gives the first answer.
WORK = """
rng = np.random.default_rng(0)
x = rng.standard_normal((8, 3, 48, 48), np.float32)
weight = rng.standard_normal((64, 3, 8, 8), np.float32)
bank = fc.FilterBank(weight, activation="relu", pool="max", pool_size=4)
first = bank(x, workers=3)

def works():
    return np.array_equal(bank(x, workers=3), first)
"""


def test_sixteen_threads_share_one_bank():
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((40, 3, 7, 7), np.float32)
    # More shapes than a bank keeps plans for, in two types, so that its caches change under the threads.
    images = [rng.random((2, 3, 30 + i // 2, 40), ("f4", "f8")[i % 2]) for i in range(80)]
    shared, alone = (fc.FilterBank(weight, activation="tanh", pool="mean", pool_size=3) for _ in range(2))
    expected, start = [alone(x, workers=1) for x in images], threading.Barrier(16)

    def wrong_results(thread):
        start.wait()
        order = np.random.default_rng(thread).permutation(len(images))[:40]
        return [i for i in order if not np.array_equal(shared(images[i], workers=1 + i % 4), expected[i])]

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(wrong_results, range(16))) == [[]] * 16


@pytest.mark.parametrize("method", [pytest.param("fork", marks=posix_only), "spawn"])
def test_a_child_process_works_after_the_parent_has(method):
    run_python(
        WORK
        + f"""
import functools, multiprocessing
with multiprocessing.get_context({method!r}).Pool(2) as pool:
    results = pool.map(functools.partial(bank, workers=3), [x] * 4)
assert all(np.array_equal(result, first) for result in results) and works()
"""
    )


@posix_only
def test_a_fork_in_the_middle_of_another_threads_call():
    run_python(
        WORK
        + """
import os, threading
def keep_busy():
    while not done:
        works()
done, thread = False, threading.Thread(target=keep_busy)
thread.start()
statuses = []
for _ in range(10):
    if not (child := os.fork()):
        os._exit(0 if works() else 1)
    statuses.append(os.waitpid(child, 0)[1])
done = True
assert statuses == [0] * 10
"""
    )


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("library", ["torch", "sklearn"])
def test_beside_a_library_with_its_own_threads(library, before):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    use = {
        "torch": "import torch; torch.set_num_threads(2); assert torch.ones(2**20).relu().sum() == 2**20",
        "sklearn": "import sklearn.cluster as c; assert c.KMeans(2).fit([[0], [1]] * 600).inertia_ == 0",
    }[library]
    run_python(
        f"""{WORK}
{use}
assert works()
import os
if hasattr(os, "fork"):
    if not (child := os.fork()):
        os._exit(0 if works() else 1)
    assert os.waitpid(child, 0)[1] == 0
""",
        first=use if before else "",
    )


# The cores that each of fastconv's helpers may run on.
HELPER_CORES = """
import os
others = set(os.listdir("/proc/self/task"))
{}
def helper_cores():
    return [os.sched_getaffinity(int(task)) for task in set(os.listdir("/proc/self/task")) - others]
"""
several_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="pins threads"
)


@several_cores
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
def test_helpers_do_not_inherit_the_one_core_that_openmp_pins(before):
    pytest.importorskip("sklearn")
    cores = os.sched_getaffinity(0)
    run_python(
        f"""
import os, sklearn
assert len(os.sched_getaffinity(0)) == 1
assert fc.runtime.usable_cores() == {fc.runtime.usable_cores()}
{HELPER_CORES.format(WORK)}
# A helper that was found stalled keeps off the caller's core.
assert len(helper_cores()) == 2 and all(own | os.sched_getaffinity(0) == {cores} for own in helper_cores())
""",
        first="import sklearn" * before,
        OMP_PROC_BIND="true",
    )


@several_cores
def test_helpers_that_are_moved_about_stay_on_the_cores_that_they_were_given():
    run_python(
        HELPER_CORES.format(WORK + "cores = sorted(os.sched_getaffinity(0))[:2]")
        + """
def confine(caller, helpers):
    for task in set(os.listdir("/proc/self/task")) - others:
        os.sched_setaffinity(int(task), helpers)
    os.sched_setaffinity(0, caller)

# Three threads on two cores keep stalling each other. Then they are all confined, as by `taskset -a`.
for caller, helpers in [(cores[:1], cores), (cores[1:], cores[1:]), (cores[:1], cores[:1])]:
    confine(caller, helpers)
    for _ in range(100):
        assert works()
        assert all(own <= set(helpers) for own in helper_cores())
        assert os.sched_getaffinity(0) == set(caller)
"""
    )


def test_leaving_while_a_daemon_thread_is_in_a_call():
    run_python(
        WORK
        + """
import threading, time
endless = np.broadcast_to(x[0], (10**7, *x.shape[1:]))
pooled = fc.FilterBank(weight[:8], pool="max", pool_grid=1)
threading.Thread(target=pooled, args=(endless, None, 3), daemon=True).start()
time.sleep(0.2)
"""
    )


# Each would run for minutes, on inputs that take little memory.
LONG_CALLS = [
    'fc.conv2d(endless(10**6, 3, 256, 256), weight[:16], pool="max", pool_grid=1, algorithm="direct")',
    'fc.conv2d(endless(10**6, 3, 256, 256), weight[:16], pool="max", pool_grid=1, algorithm="fft")',
    'fc.conv2d(endless(1, 3, 10**6, 10**5), weight, pool="mean", pool_grid=1)',
    "fc.max_pool2d(endless(10**6, 1, 4096, 4096), 2048)",
    "fc.block_reduce(endless(10**7, 10**6), 10**5)",
    "fc.conv2d_backward(endless(1, 16, 601, 601), endless(1, 32, 900, 900), endless(16, 32, 300, 300))",
    "fastconv.ndimage.gaussian_filter(endless(6000, 6000), 1500)",
    "fastconv.ndimage.median_filter(endless(8000, 8000), 61)",
    "fastconv.ndimage.maximum_filter(endless(8000, 8000), footprint=rng.random((201, 201)) < 0.5)",
    "fastconv.signal.convolve2d(rng.random((4000, 4000)), rng.random((1000, 1000)))",
    "fastconv.signal.upfirdn(rng.random(10**6), endless(10**7), 3, 2)",
]


def test_ctrl_c_stops_a_long_call_and_the_next_one_works():
    run_python(
        WORK
        + f"""
import signal, threading
import fastconv.ndimage, fastconv.signal

def endless(*shape):
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
for call in {LONG_CALLS}:
    print(call, flush=True)
    try:
        threading.Timer(0.4, signal.raise_signal, [signal.SIGINT]).start()
        eval("lambda: " + call)()  # an interrupt inside eval itself would set the exit status
    except KeyboardInterrupt:
        assert works()
    else:
        raise AssertionError("it finished")
"""
    )


@linux_only
@pytest.mark.skipif("san" in os.environ.get("LD_PRELOAD", ""), reason="sanitizers reserve all address space")
def test_running_out_of_memory_is_a_memory_error_and_the_next_call_works():
    run_python(
        """
        import resource

        x, weight = np.ones((2, 64, 96, 96)), np.ones((64, 64, 9, 9))
        out = np.zeros((2, 64, 88, 88))
        fc.conv2d(x[:0], weight, algorithm="fft")
        unlimited, causes = resource.getrlimit(resource.RLIMIT_AS), set()
        for megabytes in range(0, 2000, 2):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), unlimited[1]))
            try:
                fc.conv2d(x, weight, algorithm="fft", out=out, workers=4)
                break
            except MemoryError as error:
                causes.add(str(error))
            finally:
                resource.setrlimit(resource.RLIMIT_AS, unlimited)
        assert any("fastconv" in cause for cause in causes), causes
        assert np.allclose(out, 64 * 81)
        assert np.allclose(fc.conv2d(x, weight, workers=4), 64 * 81)
        """
    )


def test_importing_loads_nothing_heavy_and_leaves_subnormals_alone():
    loaded = run_python(
        """
        import fastconv.ndimage, fastconv.signal
        assert sys.float_info.min / 2 > 0
        print(*{name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)
        """,
        first="import sys, numpy; before = set(sys.modules)",
    )
    ours = {name for name in loaded.split() if "cython" not in name}
    assert ours - {"numpy"} == {"fastconv", "threadpoolctl"}
