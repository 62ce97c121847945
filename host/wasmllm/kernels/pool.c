/* Persistent threads. Each claims work from a stretch of its own, and then from the others'.
 *
 * So a thread mostly goes on where it stopped, with the weights that it has fetched ahead.
 * Nobody waits for a thread that has claimed nothing, and one that waits offers its core to others.
 * So a pool that shares its cores with guests or other models loses little.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tasks.h"

enum { STACK_BYTES = 1 << 20 };

/* A thread sleeps only after this long, which outlasts the gap between a model's steps: an idle
 * core is slow to wake. A helper yields from the start, so that whatever else wants its core runs
 * while it has claimed nothing. The caller first spins, since its wait is nearly always short. */
enum { AWAKE_NANOSECONDS = 1500000, CALLER_SPIN_NANOSECONDS = 100000 };

struct event {
    pthread_cond_t condition;
    atomic_int sleepers;
};

/* The grains that are left before `end`, and the thread that takes them first. */
struct stretch {
    _Alignas(LINE) atomic_int left;
    int end;
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    /* These are written only while no grain is claimed, and each `end` before its `left`. They are
     * read only by a thread that holds a grain. */
    work_function *work;
    const void *task;
    int units, grain;

    atomic_uint posts;
    atomic_int unfinished;
    atomic_bool closing;
    pthread_mutex_t lock;
    struct event posted, finished;
    int threads, started;
    struct stretch stretches[]; /* The first is the caller's. */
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

/* Whether there has been a post since the one that was `seen`, or that one has been finished. */
static bool has_happened(struct pool *pool, struct event *event, unsigned seen) {
    return event == &pool->posted ? pool->posts != seen : !pool->unfinished;
}

static void await(struct pool *pool, struct event *event, unsigned seen, int64_t spin) {
    int64_t began = 0;
    for (int spins = 1; !has_happened(pool, event, seen); spins++) {
        relax();
        if (spins % 64) continue;
        if (!began) began = nanoseconds();
        int64_t waited = nanoseconds() - began;
        if (waited < AWAKE_NANOSECONDS) {
            if (waited >= spin) sched_yield();
            continue;
        }
        pthread_mutex_lock(&pool->lock);
        event->sleepers++;
        while (!has_happened(pool, event, seen)) pthread_cond_wait(&event->condition, &pool->lock);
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

static unsigned post(struct pool *pool) {
    unsigned posts = ++pool->posts;
    announce(pool, &pool->posted);
    return posts;
}

/* Claims shrink with what is left: long runs first, and an even finish. */
static void take_from(struct pool *pool, struct stretch *stretch) {
    int done = 0;
    for (int left = stretch->left; left > 0;) {
        int claim = DIVIDE_UP(left, 2);
        if (!atomic_compare_exchange_weak(&stretch->left, &left, left - claim)) continue;
        int begin = (stretch->end - left) * pool->grain;
        pool->work(pool->task, begin, MIN(begin + claim * pool->grain, pool->units));
        done += claim;
        left = stretch->left;
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) announce(pool, &pool->finished);
}

static void take_part(struct pool *pool, int own) {
    for (int i = 0; i < pool->threads; i++)
        take_from(pool, pool->stretches + (own + i) % pool->threads);
}

static void *help(void *argument) {
    struct stretch *own = argument;
    struct pool *pool = own->pool;
    for (unsigned seen = pool->posts; !pool->closing; seen = pool->posts) {
        take_part(pool, own - pool->stretches);
        await(pool, &pool->posted, seen, 0);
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
    int grains = pool->unfinished = DIVIDE_UP(units, grain);
    for (int i = 0, begin = 0; i < pool->threads; i++) {
        int count = DIVIDE_UP(grains - begin, pool->threads - i);
        pool->stretches[i].end = begin += count;
        atomic_store_explicit(&pool->stretches[i].left, count, memory_order_release);
    }
    unsigned seen = post(pool);
    take_part(pool, 0);
    await(pool, &pool->finished, seen, CALLER_SPIN_NANOSECONDS);
}

struct pool *pool_create(int threads) {
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct stretch);
    struct pool *pool = aligned_alloc(LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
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
    for (; pool->started < threads - 1; pool->started++) {
        struct stretch *own = pool->stretches + 1 + pool->started;
        own->pool = pool;
        if (pthread_create(&own->thread, &attributes, help, own)) break;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    if (pool->started == threads - 1) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(struct pool *pool) {
    pool->closing = true;
    post(pool);
    for (int i = 1; i <= pool->started; i++) pthread_join(pool->stretches[i].thread, NULL);
    pthread_cond_destroy(&pool->posted.condition);
    pthread_cond_destroy(&pool->finished.condition);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
