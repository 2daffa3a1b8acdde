#include "base/threads.h"

#include "base/fork.h"

#include <cblas.h>
#include <omp.h>
#include <pthread.h>

/* These mirror OpenBLAS's own global setting, and so cannot belong to any one object. */
static pthread_mutex_t serial_lock = PTHREAD_MUTEX_INITIALIZER;
static int serial_users;
static int threads_to_restore;

int thread_count(int requested) {
    if (team_may_be_lost()) {
        return 1;
    }
    return requested > 0 ? requested : omp_get_max_threads();
}

void blas_serial_begin(void) {
    /* A child would inherit the count of 1, and whichever of OpenBLAS's locks were held. */
    fork_delay_begin();
    /* OpenBLAS's OpenMP build is serial inside a parallel region already, and setting its count
     * would change OpenMP's. */
    if (openblas_get_parallel() != OPENBLAS_THREAD) {
        return;
    }
    pthread_mutex_lock(&serial_lock);
    if (serial_users++ == 0) {
        threads_to_restore = openblas_get_num_threads();
        openblas_set_num_threads(1);
    }
    pthread_mutex_unlock(&serial_lock);
}

void blas_serial_end(void) {
    if (openblas_get_parallel() == OPENBLAS_THREAD) {
        pthread_mutex_lock(&serial_lock);
        if (--serial_users == 0) {
            openblas_set_num_threads(threads_to_restore);
        }
        pthread_mutex_unlock(&serial_lock);
    }
    fork_delay_end();
}
