/* Surviving fork(). The child has only the thread that forked, so it would wait for ever on a lock
 * that another thread held, or on OpenMP threads that the runtime believes it still has. */
#ifndef BASE_FORK_H
#define BASE_FORK_H

#include <pthread.h>
#include <stdbool.h>
#include <sys/types.h>

/* A fork on another thread waits until every pair of these has ended. Pairs may nest. */
void fork_delay_begin(void);
void fork_delay_end(void);

/* A mutex that is taken with these is free in a child, and what it guards is whole. */
void lock_acquire(pthread_mutex_t *lock);
void lock_release(pthread_mutex_t *lock);

/* As gettid, which glibc lacks before 2.30. */
pid_t thread_id(void);

/* Whether this thread may have lost its OpenMP threads in a fork, and so must work alone. */
bool team_may_be_lost(void);

#endif
