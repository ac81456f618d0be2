/* A device's threads. All of them walk one table of calls, and meet after each call that was shared out. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

typedef struct {
    int (*kernel)(const i64 *, Share *);
    const i64 *arguments;
    i64 threads;
} Call;

typedef struct {
    i64 size;
    pthread_t *helpers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    const Call *calls; /* null tells the helpers to end */
    i64 count, workspace_bytes, bad_index;
    char *workspaces;
    _Atomic i64 hired, round, failed;
    char apart[64];
    _Atomic i64 arrived, meeting;
} Team;

/* Denormal numbers are slow, and too small to matter. The flag is the thread's, so it is put back afterwards. */
#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#define FLUSH_DENORMALS 0x8040
INLINE uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("yield")
#define FLUSH_DENORMALS (1 << 24)
INLINE uint64_t float_mode(void) { uint64_t mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
INLINE void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#define RELAX()
#define FLUSH_DENORMALS 0
INLINE uint64_t float_mode(void) { return 0; }
INLINE void set_float_mode(uint64_t mode) {}
#endif

/* Waits a little for `counter` to move on from `seen`, giving way to other threads. Returns whether it did. */
static int await(_Atomic i64 *counter, i64 seen, int yields) {
    for (int i = 0; i < 200 + yields; i++) {
        if (*counter != seen) return 1;
        if (i < 200) RELAX();
        else sched_yield();
    }
    return 0;
}

static void meet(Team *team) {
    i64 meeting = team->meeting;
    if (++team->arrived == team->size) {
        team->arrived = 0;
        team->meeting++;
    } else if (!await(&team->meeting, meeting, 20000)) {
        while (team->meeting == meeting) nanosleep(&(struct timespec){0, 50000}, 0);
    }
}

/* After a failure the threads skip the remaining kernels, but still meet, so that none is left waiting. */
static void work(Team *team, i64 thread, int together) {
    const Call *calls = team->calls;
    i64 count = team->count;
    uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_DENORMALS);
    for (i64 i = 0; i < count; i++) {
        Share share = {thread, calls[i].threads, team->workspaces, team->workspace_bytes, 0};
        if (thread < share.threads && team->failed < 0 && calls[i].kernel(calls[i].arguments, &share)) {
            i64 none = -1;
            if (atomic_compare_exchange_strong(&team->failed, &none, i)) team->bad_index = share.bad_index;
        }
        if (together && (i + 1 == count || share.threads > 1 || calls[i + 1].threads > 1)) meet(team);
    }
    set_float_mode(mode);
}

static void *help(void *argument) {
    Team *team = argument;
    i64 thread = ++team->hired;
    for (i64 seen = 0;; seen++) {
        if (!await(&team->round, seen, 500)) {
            pthread_mutex_lock(&team->lock);
            while (team->round == seen) pthread_cond_wait(&team->wake, &team->lock);
            pthread_mutex_unlock(&team->lock);
        }
        if (!team->calls) return 0;
        work(team, thread, 1);
    }
}

static void start_round(Team *team) {
    pthread_mutex_lock(&team->lock);
    team->round++;
    pthread_cond_broadcast(&team->wake);
    pthread_mutex_unlock(&team->lock);
}

/* A team of `*size` threads, counting the caller. If the system grants fewer, `*size` says how many. */
Team *team_open(i64 *size) {
    Team *team = calloc(1, sizeof *team + *size * sizeof(pthread_t));
    if (!team) return 0;
    team->helpers = (pthread_t *)(team + 1);
    pthread_mutex_init(&team->lock, 0);
    pthread_cond_init(&team->wake, 0);
    sigset_t all, before; /* helpers inherit a mask that leaves signals to Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (team->size = 1; team->size < *size && !pthread_create(team->helpers + team->size, 0, help, team);) team->size++;
    pthread_sigmask(SIG_SETMASK, &before, 0);
    *size = team->size;
    return team;
}

/* Returns -1, or the number of the call that met an index out of range, which is then in `*bad_index`. */
i64 team_run(Team *team, const Call *calls, i64 count, char *workspaces, i64 workspace_bytes, i64 *bad_index) {
    int together = 0;
    for (i64 i = 0; i < count; i++) together |= calls[i].threads > 1;
    team->calls = calls, team->count = count, team->failed = -1;
    team->workspaces = workspaces, team->workspace_bytes = workspace_bytes;
    if (together) start_round(team);
    work(team, 0, together);
    *bad_index = team->bad_index;
    return team->failed;
}

void team_close(Team *team) {
    team->calls = 0;
    start_round(team);
    for (i64 i = 1; i < team->size; i++) pthread_join(team->helpers[i], 0);
    free(team);
}
