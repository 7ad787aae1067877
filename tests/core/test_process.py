"""How the native backend behaves inside a process: threads, fork, signals, memory and fallback."""

import ctypes
import ctypes.util
import os
import platform
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from builders import random_model, random_rows

import vaeber
from vaeber import Vaeber

pytestmark = pytest.mark.native
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
# A sanitizer's shadow memory and quarantine hide what the process itself uses.
plain_memory = pytest.mark.skipif(
    sys.platform != "linux" or "asan" in os.environ.get("LD_PRELOAD", ""), reason="needs /proc"
)
PRELUDE = f"""
import os, resource, sys, warnings
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import numpy as np, vaeber
from builders import random_model, random_rows

def megabytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith(field))
"""


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_import_is_light():
    heavy = "{'scipy', 'torch', 'pandas', 'pyarrow', 'matplotlib', 'safetensors', 'tqdm'}"
    assert run(f"print({heavy} & set(sys.modules))") == "set()"


def test_python_threads_share_a_model():
    model = random_model(40, (50,), 4)
    x = random_rows(model, 3000)

    def job(_):
        return Vaeber(x, latent_dim=9), model.elbo(x, 4)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(job, range(8)))
    assert all(result == job(0) for result in results)


@linux
def test_fork_after_a_parallel_call():
    script = """
        x = np.random.default_rng(0).normal(size=(20_000, 30))
        expected = vaeber.Vaeber(x, n_threads=2)
        for generation in range(2):
            child = os.fork()
            assert vaeber.Vaeber(x, n_threads=2) == expected
            if child:
                sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print("grandchild")
    """
    assert run(script) == "grandchild"


def endless_jobs():
    """Calls that each take minutes or more."""
    model = random_model(30, (300,), 4)
    rows = np.broadcast_to(np.ones(30), (10**7, 30))
    return {
        "draws": lambda: Vaeber([1], latent_dim=50, n_samples=2**31),
        "rows": lambda: Vaeber(np.broadcast_to(0.1, (10**6, 10**5)), latent_dim=4),
        "one row": lambda: model.log_likelihood(rows[:1], 2**31),
        "many rows": lambda: model.elbo(rows, 1000),
    }


@linux
@pytest.mark.parametrize("job", ["draws", "rows", "one row", "many rows"])
def test_ctrl_c_ends_a_call(job):
    """The signal comes from another Python thread, which can only run if the GIL is released."""
    call = endless_jobs()[job]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert Vaeber([[0.5, 0.3], [-0.2, 1.1]], latent_dim=1).kl == pytest.approx(0.07511324)


def test_threadpoolctl_limits_the_threads():
    with threadpoolctl.threadpool_limits(1):
        assert vaeber.info()["threads"] == 1


@linux
def test_affinity_and_quota_limit_the_threads():
    script = """
        from vaeber.backends.native import Core
        print(Core(vaeber.info()["instruction_set"], 1).threads())
        vaeber.info()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(vaeber.info()["threads"])
    """
    assert run(script, OMP_NUM_THREADS="64").split() == ["1", "1"]


@pytest.mark.parametrize("limit", [{"OMP_THREAD_LIMIT": "1"}, {"OMP_MAX_ACTIVE_LEVELS": "0"}])
def test_openmps_limits_are_reported(limit):
    assert run("print(vaeber.info()['threads'])", **limit) == "1"


def test_loading_the_extension_leaves_denormals_alone():
    """A library that is linked with fast math flushes them in the whole process."""
    assert run("vaeber.info(); print(sys.float_info.min / 2 > 0)") == "True"


@linux
def test_a_team_that_stalls_keeps_its_bits():
    """Two threads on one CPU, so that the caller switches between teamwork and working alone."""
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        x = np.random.default_rng(0).random((400, 64)) < 0.2
        models = [vaeber.fit(x, hidden=64, epochs=40, n_threads=n).model for n in (1, 2)]
        print((models[0].flatten() == models[1].flatten()).all())
    """
    assert run(script).split() == ["True"]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/outside", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        (
            "2:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        (
            "2:cpuacct,cpu:/x",
            {"cpu,cpuacct/x/cpu.cfs_quota_us": "300", "cpu,cpuacct/x/cpu.cfs_period_us": "100"},
            3,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 0),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, expected):
    from vaeber.backends.native.quota import cpu_quota

    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == expected


@linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86's rounding constants")
def test_the_callers_floating_point_mode_is_neither_used_nor_changed():
    libm, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800
    model = random_model(20, (30,), 3)
    x = random_rows(model, 2000)
    expected = model.elbo(x, 8, n_threads=2).recon_per_point
    libm.fesetround(upward)
    try:
        got = model.elbo(x, 8, n_threads=2).recon_per_point
        assert libm.fegetround() == upward
    finally:
        libm.fesetround(0)
    np.testing.assert_array_equal(got, expected)
    assert np.float64(5e-324) * 2 > 0


def test_the_environment_forces_an_instruction_set():
    lowest = vaeber.info()["instruction_sets"][0]
    assert run("print(vaeber.info()['instruction_set'])", VAEBER_ISA=lowest) == lowest
    with pytest.raises(AssertionError, match="VAEBER_ISA must be one of"):
        run("vaeber.info()", VAEBER_ISA="mmx")


def test_fallback_warns_once():
    script = """
        sys.modules["vaeber.backends.native._core"] = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [vaeber.Vaeber([[0.5, 0.3], [-0.2, 1.1]], latent_dim=1) for _ in range(2)]
        print(len(caught), vaeber.info()["backend"], round(results[1].kl, 8))
        try:
            vaeber.Vaeber([1], backend="native")
        except ImportError:
            print("refused")
    """
    assert run(script).split() == ["1", "python", "0.07511324", "refused"]


@plain_memory
def test_absurd_sizes_under_a_memory_cap():
    script = """
        model = random_model()
        x = random_rows(model, 4000)
        vaeber.Vaeber(x, latent_dim=30)
        cap = int(megabytes("VmSize") + 500) << 20
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for call in (
            lambda: vaeber.Vaeber(np.ones((1, 10**5)), latent_dim=20_000),
            lambda: vaeber.Vaeber([1], latent_dim=20_000, n_samples=10**6),
            lambda: vaeber.Vaeber([1], latent_dim=10**6, n_samples=10**6, stream="interleaved"),
            lambda: vaeber.Vaeber(np.broadcast_to(1.0, (10**12, 2))),
            lambda: vaeber.Vaeber(x, n_samples=10**12),
            lambda: vaeber.normal_stream(10**12),
            lambda: model.elbo(x, 10**12),
            lambda: model.sample(10**12),
            lambda: vaeber.fit(x, hidden=(10**9,), epochs=1),
            lambda: vaeber.fit(x, latent_dim=10**9, epochs=1),
            lambda: vaeber.fit(x, n_samples=8000, batch_size=4000, epochs=1),
        ):
            try:
                call()
            except (ValueError, MemoryError):
                continue
            sys.exit(f"line {call.__code__.co_firstlineno} was not refused")
        print(vaeber.Vaeber(x, latent_dim=30, n_threads=1024).n)  # more stacks than fit
    """
    assert run(script) == "4000"


@plain_memory
def test_memory_does_not_grow_with_rows_or_draws():
    script = """
        model = random_model(8, (8,), 2, dtype=np.float32)
        before = megabytes("VmHWM")
        vaeber.Vaeber(np.broadcast_to(np.ones(2000, np.float16), (30_000, 2000)), n_threads=2)
        vaeber.Vaeber([1], n_samples=10**7, n_threads=2)
        model.log_likelihood(np.ones((1, 8)), 10**7, n_threads=2)
        model.elbo(np.broadcast_to(np.ones(8, np.uint8), (200_000, 8)), n_threads=2)
        print(megabytes("VmHWM") - before)
    """
    assert float(run(script)) < 64


@plain_memory
def test_many_calls_do_not_leak():
    """VAEBER_SOAK_CALLS sets the number of calls."""
    script = """
        calls = int(os.environ.get("VAEBER_SOAK_CALLS", 30_000))
        model, x = random_model(), np.ones((2, 7))

        def soak(count):
            for call in range(count):
                vaeber.vae_elbo(x)
                if call % 16 == 0:
                    model.astype(np.float32).gradient(x) if call % 160 == 0 else model.elbo(x, 2)
            return megabytes("VmRSS")

        for _ in range(400):  # planning fills the free lists of Python itself
            model.astype(np.float32).gradient(x)
        print(-soak(2000) + soak(calls))
    """
    assert float(run(script)) < 0.5


def test_a_used_model_is_freed_without_the_cycle_collector():
    model = random_model()
    for backend in ("native", "python"):
        model.elbo(random_rows(model, 2), backend=backend)
    alive = weakref.ref(model)
    del model
    assert alive() is None
