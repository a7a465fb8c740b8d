// Each thread starts on a contiguous share of a loop, which keeps its reads sequential, and then takes what
// is left of the others'. The caller waits only for threads that have joined, so one that is asleep, or whose
// core another process holds, delays nobody. OpenMP's barrier would wait for it.
#define _POSIX_C_SOURCE 200809L

#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "kernels.h"

enum {
    MAX_THREADS = 256,
    CACHE_LINE = 128,
    // Longer than the host's work between two forward passes, so that threads stay awake while there is work.
    SPIN_NANOSECONDS = 3000000,
    POLLS_PER_YIELD = 256,
};

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} Share;

static struct {
    Share shares[MAX_THREADS];
    Task *task;
    void *context;
    _Alignas(CACHE_LINE) _Atomic uint64_t open_loop; // The number of the loop that may be joined, or 0.
    _Alignas(CACHE_LINE) _Atomic int32_t joined;
    _Atomic int32_t sleeping, threads;
    int32_t started;
    uint64_t loops;
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
} pool = {
    .threads = 1,
    .started = 1,
    .caller = PTHREAD_MUTEX_INITIALIZER,
    .sleep = PTHREAD_MUTEX_INITIALIZER,
    .wake = PTHREAD_COND_INITIALIZER,
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// One turn of a busy wait. Returns true on the turns that offer the core to other processes.
static bool relax(uint32_t turn) {
    if (turn % POLLS_PER_YIELD == 0) {
        sched_yield();
        return true;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return false;
}

static void work(int32_t thread) {
    int32_t threads = pool.threads;
    for (int32_t offset = 0; offset < threads; offset++) {
        Share *share = &pool.shares[(thread + offset) % threads];
        for (int64_t index; (index = atomic_fetch_add(&share->next, 1)) < share->end;)
            pool.task(pool.context, index);
    }
}

static uint64_t new_loop(int32_t thread, uint64_t seen) {
    uint64_t loop = pool.open_loop;
    return loop != seen && thread < pool.threads ? loop : 0;
}

static uint64_t await_loop(int32_t thread, uint64_t seen) {
    uint64_t loop;
    for (;;) {
        int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
        for (uint32_t turn = 1; thread < pool.threads && !(relax(turn) && nanoseconds() > deadline); turn++)
            if ((loop = new_loop(thread, seen)))
                return loop;
        // A thread that wakes too late for one loop spins again, to be there for the next.
        pthread_mutex_lock(&pool.sleep);
        pool.sleeping++;
        if (!new_loop(thread, seen))
            pthread_cond_wait(&pool.wake, &pool.sleep);
        pool.sleeping--;
        pthread_mutex_unlock(&pool.sleep);
    }
}

static void *worker(void *argument) {
    int32_t thread = (int32_t)(intptr_t)argument;
    for (uint64_t loop = 0;;) {
        loop = await_loop(thread, loop);
        pool.joined++;
        if (pool.open_loop == loop)
            work(thread);
        pool.joined--;
    }
    return NULL;
}

void tg_set_threads(int32_t count) {
    pthread_mutex_lock(&pool.caller);
    for (pthread_t id; pool.started < count && pool.started < MAX_THREADS; pool.started++) {
        if (pthread_create(&id, NULL, worker, (void *)(intptr_t)pool.started))
            break;
        pthread_detach(id);
    }
    pool.threads = count < 1 ? 1 : count < pool.started ? count : pool.started;
    pthread_mutex_unlock(&pool.caller);
}

int32_t thread_count(void) { return pool.threads; }

void parallel_for(Task *task, void *context, int64_t count) {
    if (count == 1) {
        task(context, 0);
        return;
    }
    pthread_mutex_lock(&pool.caller);
    int32_t threads = pool.threads;
    for (int32_t thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&pool.shares[thread].next, count * thread / threads, memory_order_relaxed);
        pool.shares[thread].end = count * (thread + 1) / threads;
    }
    pool.task = task;
    pool.context = context;
    pool.open_loop = ++pool.loops;
    if (pool.sleeping) {
        pthread_mutex_lock(&pool.sleep);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.sleep);
    }
    work(0);
    pool.open_loop = 0;
    for (uint32_t turn = 1; pool.joined; turn++)
        relax(turn);
    pthread_mutex_unlock(&pool.caller);
}
