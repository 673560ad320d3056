import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import restride as rs
from helpers import assert_same_bits, cli, iota, run_python

THREADS = "import restride; print(restride.get_num_threads())"
PLAIN = {k: v for k, v in os.environ.items() if k not in ("OMP_NUM_THREADS", "LOCAL_WORLD_SIZE")}


def test_importing_loads_no_array_library():
    code = "import sys, restride._cli; print({'torch', 'numpy', 'rich'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"


def test_numpy_work_does_not_import_torch():
    code = (
        "import sys, numpy, restride; restride.cat([numpy.ones(3)]); print('torch' in sys.modules)"
    )
    assert run_python(code).strip() == "False"


def test_the_default_thread_count():
    assert int(run_python(THREADS, env=PLAIN | {"OMP_NUM_THREADS": "5"})) == 5
    alone = int(run_python(THREADS, env=PLAIN))
    assert int(run_python(THREADS, env=PLAIN | {"LOCAL_WORLD_SIZE": "2"})) == max(alone // 2, 1)
    pinned = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);" + THREADS
    assert int(run_python(pinned, env=PLAIN)) == 1


# A machine of any size: the process LAUNCHER may use ALL CPUs, and each other one OWN.
AFFINITY = """
#include <sched.h>
#include <stdlib.h>
extern "C" int sched_getaffinity(pid_t process, size_t size, cpu_set_t* mask) {
  CPU_ZERO_S(size, mask);
  for (int i = atoi(getenv(process == atoi(getenv("LAUNCHER")) ? "ALL" : "OWN")); i-- > 0;)
    CPU_SET_S(i, size, mask);
  return 0;
}"""


def test_ranks_that_are_bound_to_cores_do_not_divide_them_again(tmp_path):
    shim = tmp_path / "affinity.so"
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", shim]
    subprocess.run(command, input=AFFINITY, text=True, check=True)

    def threads(own, **variables):
        env = PLAIN | {"LD_PRELOAD": str(shim), "LAUNCHER": str(os.getpid()), "ALL": "64"}
        wrapped = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", THREADS]
        return int(subprocess.check_output(wrapped, env=env | {"OWN": str(own)} | variables))

    if threads(64) != 64:
        pytest.skip("a control group limits the CPUs")
    assert threads(16, OMPI_COMM_WORLD_LOCAL_SIZE="4") == 16  # bound to its cores
    assert threads(32, OMPI_COMM_WORLD_LOCAL_SIZE="8") == 8  # bound to a socket
    assert threads(64, LOCAL_WORLD_SIZE="8") == 8
    assert threads(4, SLURM_STEP_TASKS_PER_NODE="4(x2)", SLURM_CPUS_ON_NODE="16") == 4
    assert threads(16, SLURM_STEP_TASKS_PER_NODE="4(x2)", SLURM_CPUS_ON_NODE="16") == 4


@pytest.mark.parametrize("target", rs.config()["cpu"].partition(":")[2].strip(" )").split())
def test_a_simd_target_can_be_chosen(target):
    assert f" {target} (" in cli("info", env=os.environ | {"RESTRIDE_SIMD": target.lower()}).stdout


def test_forking_in_the_middle_of_other_threads_work():
    code = """
import os, signal, threading, warnings, numpy as np, restride as rs
warnings.simplefilter("ignore")
rs.set_num_threads(3)
x = np.arange(1 << 20).reshape(1024, 1024)
def churn():
    while True:
        rs.contiguous(x.T)
threading.Thread(target=churn, daemon=True).start()
for _ in range(30):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if np.array_equal(rs.contiguous(x.T), x.T) else 1)
    assert os.waitpid(child, 0)[1] == 0
print("all done")
"""
    assert run_python(code) == "all done\n"


def test_forking_while_another_thread_makes_the_first_call():
    code = """
import os, signal, threading, time, warnings, numpy as np, restride as rs
warnings.simplefilter("ignore")
x = np.arange(1 << 16).reshape(256, 256)
def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(0 if work() else 1)
    return os.waitpid(child, 0)[1] == 0
def race(delay):
    threading.Thread(target=rs.contiguous, args=(x.T,)).start()
    time.sleep(delay)
    return in_child(lambda: np.array_equal(rs.contiguous(x.T), x.T))
print(all(in_child(lambda: race(i * 1e-5)) for i in range(50)))
"""
    assert run_python(code) == "True\n"


def test_threads_may_call_at_once():
    def work(i):
        x = iota(300 + i % 5, 500) + i
        assert_same_bits(rs.contiguous(x.T), x.T)
        return 1

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(100))) == 100


def test_the_gil_is_released():
    """With switching off, the other thread can run only while restride has let go."""
    x, seen, go = np.ones((2048, 2048)), [], threading.Event()
    thread = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        for _ in range(1000):
            if not seen:
                rs.contiguous(x.T)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        thread.join()
