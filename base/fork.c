#include "base/fork.h"

#include <dlfcn.h>
#include <link.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    PAUSE_SOFT = 1,      /* omp_pause_soft */
    PF_FORKNOEXEC = 0x40 /* in the flags of /proc/self/stat: forked, and has not called exec */
};

/* Work holds it for reading, and a fork for writing. Steady work must not starve a fork. */
static pthread_rwlock_t gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static _Thread_local int delays;

/* The thread that forked is the child's main thread. */
static bool main_team_may_be_lost;
static _Thread_local bool forks_with_team;

/* omp_pause_resource_all, or NULL: a Python package may have brought an older libgomp. */
static int (*end_team)(int kind);

void fork_delay_begin(void) {
    if (delays++ == 0) {
        pthread_rwlock_rdlock(&gate);
    }
}

void fork_delay_end(void) {
    if (--delays == 0) {
        pthread_rwlock_unlock(&gate);
    }
}

void lock_acquire(pthread_mutex_t *lock) {
    fork_delay_begin();
    pthread_mutex_lock(lock);
}

void lock_release(pthread_mutex_t *lock) {
    pthread_mutex_unlock(lock);
    fork_delay_end();
}

pid_t thread_id(void) {
    return (pid_t)syscall(SYS_gettid);
}

bool team_may_be_lost(void) {
    return main_team_may_be_lost && thread_id() == getpid();
}

/* Both processes start a new team when they next need one. A kernel that forks may be delaying
 * forks itself, and cannot wait for that to end. */
static void before_fork(void) {
    if (delays == 0) {
        pthread_rwlock_wrlock(&gate);
    }
    forks_with_team = team_may_be_lost() || !end_team || end_team(PAUSE_SOFT) != 0;
}

static void after_fork_in_parent(void) {
    if (delays == 0) {
        pthread_rwlock_unlock(&gate);
    }
}

/* Unlocking is not enough, since glibc knows a writer by its thread id, which has changed. */
static void after_fork_in_child(void) {
    pthread_rwlock_unlock(&gate);
    gate = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    if (delays > 0) {
        pthread_rwlock_rdlock(&gate);
    }
    main_team_may_be_lost = forks_with_team;
}

static bool is_forked_child(void) {
    enum {
        FIELDS_BEFORE_FLAGS = 6 /* after the command's name, which may itself hold anything */
    };
    char line[256] = "";
    FILE *facts = fopen("/proc/self/stat", "re");
    if (facts) {
        line[fread(line, 1, sizeof line - 1, facts)] = '\0';
        fclose(facts);
    }
    const char *field = strrchr(line, ')');
    for (int i = 0; field && i <= FIELDS_BEFORE_FLAGS; i++) {
        field = strchr(field + 1, ' ');
    }
    return field && (strtoul(field, NULL, 10) & PF_FORKNOEXEC);
}

/* The loader lists objects in the order in which it loaded them. */
static bool openmp_was_loaded_first(void) {
    Dl_info unused;
    struct link_map *object = NULL;
    struct link_map *ours = NULL;
    dladdr1((void *)omp_get_max_threads, &unused, (void **)&object, RTLD_DL_LINKMAP);
    dladdr1(&gate, &unused, (void **)&ours, RTLD_DL_LINKMAP);
    while (object && object != ours) {
        object = object->l_next;
    }
    return object != NULL;
}

/* If the fork came before this library, nothing ended the team that the parent may have had. */
__attribute__((constructor)) static void watch_forks(void) {
    end_team = (int (*)(int))dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
    main_team_may_be_lost = openmp_was_loaded_first() && is_forked_child();
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}
