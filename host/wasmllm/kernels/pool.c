/* Persistent threads that claim work from a counter.
 *
 * Nobody waits for a thread that has claimed nothing, and a wait soon turns from spinning into
 * sleep. So a pool that shares its cores with guests or other models loses little.
 */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "tasks.h"

enum { SPIN_NANOSECONDS = 100000, STACK_BYTES = 1 << 20 };

struct event {
    pthread_cond_t condition;
    atomic_int sleepers;
};

struct pool {
    /* Written only while no grain is claimed, and read only by a thread that holds one. */
    work_function *work;
    const void *task;
    int units, grain, grains;

    atomic_int unclaimed, unfinished;
    atomic_bool closing;
    pthread_mutex_t lock;
    struct event posted, finished;
    int threads, started;
    pthread_t helpers[];
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool has_work(struct pool *pool) { return pool->unclaimed > 0 || pool->closing; }
static bool is_done(struct pool *pool) { return pool->unfinished == 0; }

static void await(struct pool *pool, struct event *event, bool (*ready)(struct pool *)) {
    int64_t deadline = 0;
    for (int spins = 1; !ready(pool); spins++) {
        relax();
        if (spins % 64) continue;
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        if (nanoseconds() < deadline) continue;
        pthread_mutex_lock(&pool->lock);
        event->sleepers++;
        while (!ready(pool)) pthread_cond_wait(&event->condition, &pool->lock);
        event->sleepers--;
        pthread_mutex_unlock(&pool->lock);
        return;
    }
}

static void announce(struct pool *pool, struct event *event) {
    if (!event->sleepers) return;
    /* Whoever has counted itself a sleeper is asleep once the lock is free. */
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&event->condition);
}

/* Claims shrink with what is left: long runs of memory first, and an even finish. */
static void take_part(struct pool *pool) {
    for (int left = pool->unclaimed; left > 0;) {
        int claim = DIVIDE_UP(left, 2 * pool->threads);
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - claim)) continue;
        int begin = (pool->grains - left) * pool->grain;
        pool->work(pool->task, begin, MIN(begin + claim * pool->grain, pool->units));
        if (atomic_fetch_sub(&pool->unfinished, claim) == claim) announce(pool, &pool->finished);
        left = pool->unclaimed;
    }
}

static void *help(void *argument) {
    struct pool *pool = argument;
    while (!pool->closing) {
        take_part(pool);
        await(pool, &pool->posted, has_work);
    }
    return NULL;
}

void pool_run(struct pool *pool, work_function *work, const void *task, int units, int grain) {
    if (units <= grain || pool->threads == 1) {
        work(task, 0, units);
        return;
    }
    pool->work = work;
    pool->task = task;
    pool->units = units;
    pool->grain = grain;
    pool->unfinished = pool->grains = DIVIDE_UP(units, grain);
    pool->unclaimed = pool->grains;
    announce(pool, &pool->posted);
    take_part(pool);
    await(pool, &pool->finished, is_done);
}

struct pool *pool_create(int threads) {
    struct pool *pool = calloc(1, sizeof *pool + threads * sizeof(pthread_t));
    if (!pool) return NULL;
    pool->threads = threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted.condition, NULL);
    pthread_cond_init(&pool->finished.condition, NULL);

    /* Helpers inherit a full mask, so that signals go to the threads that can handle them. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (pool->started < threads - 1 &&
           !pthread_create(&pool->helpers[pool->started], &attributes, help, pool))
        pool->started++;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    if (pool->started == threads - 1) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(struct pool *pool) {
    pool->closing = true;
    announce(pool, &pool->posted);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->helpers[i], NULL);
    pthread_cond_destroy(&pool->posted.condition);
    pthread_cond_destroy(&pool->finished.condition);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
