#define _GNU_SOURCE
#include "runtime/parallel.h"

#include <math.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>
#include <time.h>

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#endif

static const double POLL_SECONDS = 0.05;
static const double PARALLEL_MULTIPLY_ADDS = 4e6; /* some 30 microseconds: worth waking threads */

/* ---- The floating-point mode belongs to a thread, so each sets and restores its own. ---- */

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { KEEP_MODE = 0x1F80, FLUSH_MODE = KEEP_MODE | 0x8040 };

static uint64_t swap_mode(uint64_t mode) {
    uint64_t previous = _mm_getcsr();
    _mm_setcsr((unsigned)mode);
    return previous;
}
#elif defined(__aarch64__)
enum { KEEP_MODE = 0, FLUSH_MODE = 1 << 24 };

static uint64_t swap_mode(uint64_t mode) {
    uint64_t previous;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(previous) : "r"(mode) : "memory");
    return previous;
}
#else
enum { KEEP_MODE, FLUSH_MODE };

static uint64_t swap_mode(uint64_t mode) {
    return mode;
}
#endif

/* ---- Thread counts and fork ---- */

#ifdef _OPENMP
static bool lost_its_threads;
static _Thread_local int running_threads = 1; /* OpenMP keeps a pool for each calling thread */

/* libgomp's child would wait for workers that fork did not copy. Ending them first lets both
 * processes start new ones; where the runtime cannot do that, the child uses one thread. */
static _Thread_local bool workers_ended;

static void before_fork(void) {
    running_threads = 1;
#ifdef VB_HAVE_OMP_PAUSE
    workers_ended = omp_pause_resource_all(omp_pause_soft) == 0;
#endif
}

static void in_child(void) {
    lost_its_threads |= !workers_ended;
}

__attribute__((constructor)) static void watch_forks(void) {
#ifdef KMP_VERSION_MAJOR /* LLVM's and Intel's runtimes mend themselves after a fork. */
    (void)before_fork;
    (void)in_child;
#else
    pthread_atfork(before_fork, NULL, in_child);
#endif
}

/* Some runtimes read the affinity mask only once. But where OpenMP binds threads, the caller's mask
 * is its own place alone, and only the runtime knows the rest. */
static int allowed_cpus(void) {
#ifdef __linux__
    cpu_set_t mask;
    if (omp_get_proc_bind() == omp_proc_bind_false && !sched_getaffinity(0, sizeof mask, &mask)) {
        return CPU_COUNT(&mask);
    }
#endif
    return omp_get_num_procs();
}

static int at_most(int threads, int limit) {
    return limit && limit < threads ? limit : threads;
}

int vb_threads(const vb_call *call) {
    if (lost_its_threads || omp_get_active_level() >= omp_get_max_active_levels()) {
        return 1;
    }
    int threads = call->threads;
    if (!threads) {
        threads = at_most(at_most(omp_get_max_threads(), allowed_cpus()), call->cpu_quota);
    }
    return at_most(threads, omp_get_thread_limit());
}

static void *wait_at(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

/* OpenMP ends the process if a thread cannot start, as under a cap on memory or on processes. So a
 * team first tries threads of its own, and grows only if all of them start. */
static int startable(int wanted) {
    if (wanted > running_threads) {
        pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
        int needed = wanted - running_threads, started = 0;
        pthread_t trials[needed];
        pthread_mutex_lock(&gate);
        while (started < needed && !pthread_create(&trials[started], NULL, wait_at, &gate)) {
            started++;
        }
        pthread_mutex_unlock(&gate);
        for (int i = 0; i < started; i++) {
            pthread_join(trials[i], NULL);
        }
        wanted = started == needed ? wanted : running_threads;
    }
    if (wanted > 1 && wanted != running_threads) {
#pragma omp parallel num_threads(wanted)
        atomic_signal_fence(memory_order_seq_cst); /* an empty region would be optimised away */
        running_threads = wanted;
    }
    return wanted;
}

bool vb_has_openmp(void) {
    return true;
}
#else
int vb_threads(const vb_call *call) {
    (void)call;
    return 1;
}

static int startable(int wanted) {
    return wanted;
}

bool vb_has_openmp(void) {
    return false;
}
#endif

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

vb_team vb_team_for(const vb_call *call, double multiply_adds, vb_denormals denormals) {
    bool alone = multiply_adds < PARALLEL_MULTIPLY_ADDS || call->external;
    int size = alone ? 1 : startable(vb_threads(call));
    uint64_t mode = swap_mode(KEEP_MODE);
    swap_mode(mode);
    return (vb_team){size, denormals, *call, seconds() + POLL_SECONDS, mode, VB_OK};
}

/* ---- Tasks ---- */

/* Each thread starts on a contiguous share of the tasks, counted on a cache line of its own, and
 * then helps the others. So threads keep to their own pages, yet none waits for a slow core. */
typedef struct {
    alignas(128) atomic_int_fast64_t next;
    int64_t end;
    double busy_seconds;
} share;

typedef struct {
    vb_team *team;
    vb_task *task;
    void *job;
    share *shares;
    int threads;
    atomic_bool stopped;
} run;

static void poll_caller(run *r) {
    vb_team *team = r->team;
    if (team->status != VB_OK) {
        atomic_store(&r->stopped, true);
    } else if (team->call.interrupted && seconds() > team->next_poll) {
        uint64_t mode = swap_mode(team->callers_mode);
        atomic_store(&r->stopped, team->call.interrupted());
        swap_mode(mode);
        team->next_poll = seconds() + POLL_SECONDS;
    }
}

void vb_call_back(vb_team *team, const vb_external *rows) {
    uint64_t mode = swap_mode(team->callers_mode);
    if (team->status == VB_OK && !team->call.external(team->call.caller, rows)) {
        team->status = VB_INTERRUPTED;
    }
    swap_mode(mode);
}

/* Takes tasks until none is left, and then says so, or until the time `until`. */
static bool work(run *r, int thread, double until) {
    uint64_t mode = swap_mode(r->team->denormals == VB_FLUSH_DENORMALS ? FLUSH_MODE : KEEP_MODE);
    bool in_time = true;
    for (int turn = 0; turn < r->threads; turn++) {
        share *s = &r->shares[(thread + turn) % r->threads];
        while (in_time && !atomic_load(&r->stopped) && atomic_load(&s->next) < s->end) {
            int64_t task = atomic_fetch_add(&s->next, 1);
            if (task < s->end) {
                r->task(r->job, task, thread);
            }
            if (thread == 0) {
                poll_caller(r);
            }
            in_time = until == INFINITY || seconds() < until;
        }
    }
    swap_mode(mode);
    return in_time;
}

#ifdef _OPENMP
/* On a busy machine a team waits whole time slices for a member that is not running, which makes
 * short runs far slower than on one thread. So each caller keeps an account of the seconds that its
 * teams save. Some credit absorbs a rare stall; in debt, it works alone for a while. */
static const double MOST_CREDIT = 0.02, LEAST_DEBT = 0.001, MOST_DEBT = 0.02, ALONE_PER_DEBT = 10;
static _Thread_local double credit, alone_until;

static void work_together(run *r) {
    if (seconds() < alone_until && work(r, 0, alone_until)) {
        return;
    }
    double start = seconds();
#pragma omp parallel num_threads(r->threads)
    {
        int thread = omp_get_thread_num();
        double arrival = seconds();
        work(r, thread, INFINITY);
        r->shares[thread].busy_seconds = seconds() - arrival;
    }
    double end = seconds(), saved = start - end;
    for (int thread = 0; thread < r->threads; thread++) {
        saved += r->shares[thread].busy_seconds;
    }
    credit = fmin(credit + saved, MOST_CREDIT);
    if (credit < -LEAST_DEBT) {
        alone_until = end + ALONE_PER_DEBT * fmin(-credit, MOST_DEBT);
        credit = 0;
    }
}
#endif

bool vb_run(vb_team *team, int64_t count, vb_task *task, void *job) {
    if (team->status != VB_OK) {
        return false;
    }
    /* One thread or all of them: libgomp ends and restarts threads when a team changes size. */
    int threads = count > 1 ? team->size : 1;
    share shares[threads];
    for (int thread = 0; thread < threads; thread++) {
        atomic_init(&shares[thread].next, (count * thread + threads - 1) / threads);
        shares[thread].end = (count * (thread + 1) + threads - 1) / threads;
        shares[thread].busy_seconds = 0;
    }
    run r = {team, task, job, shares, threads, false};
    if (threads == 1) {
        work(&r, 0, INFINITY);
    }
#ifdef _OPENMP
    else {
        work_together(&r);
    }
#endif
    if (atomic_load(&r.stopped)) {
        team->status = VB_INTERRUPTED;
    }
    return team->status == VB_OK;
}
