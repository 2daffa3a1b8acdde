/* Chooses the level. This file, like every one not named for an instruction set, is built for any
 * x86-64. */
#include "kernels/x86/x86.h"

#include "base/status.h"
#include "base/text.h"
#include "kernels/blas/products.h"
#include "kernels/x86/groupwise.h"
#include "kernels/x86/level.h"

#include <cpuid.h>
#include <pthread.h>
#include <stdlib.h>

#define CAP_VARIABLE "QUANTCHECK_X86_LEVEL"

extern const host_op x86_w4a4_ops[];

static bool has_avx2(void) {
    /* Not every compiler has a name for F16C. */
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}

static bool has_avx512_vnni(void) {
    return __builtin_cpu_supports("avx512vnni");
}

/* Each level needs those before it. */
static const struct {
    const char *name, *name_with_blas, *fused_path, *panel_path;
    const char *needs;
    bool (*is_present)(void);
    const host_primitives *primitives;
    const groupwise_kernels *groupwise;
    const int8_kernels *int8;
} choices[] = {
#define NAMES(name) name, name "+openblas", name " fused", name " panels"
    {NAMES("avx2"), "AVX2, FMA and F16C", has_avx2, &avx2_primitives, &avx2_groupwise, &avx2_int8},
    {NAMES("avx512"), "AVX-512 F and BW", has_avx512, &avx512_primitives, &avx512_groupwise,
     &avx512_int8},
    {NAMES("avx512vnni"), "AVX-512 VNNI", has_avx512_vnni, &avx512_primitives, &avx512_groupwise,
     &avx512_vnni_int8},
#undef NAMES
};

static pthread_once_t levels_once = PTHREAD_ONCE_INIT;
static size_t levels_present;
static x86_level levels[LENGTH(choices)];
static host_backend backends[LENGTH(choices)];

static qc_status add_operations(host_table *table, qc_error *error) {
    TRY(blas_add_operations(table, error));
    TRY(x86_add_groupwise_products(table, error));
    return host_table_add_list(table, x86_w4a4_ops, error);
}

static void find_levels(void) {
    for (size_t i = 0; i < LENGTH(choices) && choices[i].is_present(); i++) {
        levels[i] = (x86_level){*choices[i].primitives, choices[i].fused_path,
                                choices[i].panel_path, choices[i].groupwise, choices[i].int8};
        levels[i].primitives.name = choices[i].name;
        levels[i].primitives.name_with_blas = choices[i].name_with_blas;
        backends[i] = (host_backend){"x86", &levels[i].primitives, add_operations};
        levels_present++;
    }
}

static qc_status find_level(const char *name, size_t *index, qc_error *error) {
    for (*index = 0; *index < LENGTH(choices); ++*index) {
        if (strcmp(name, choices[*index].name) == 0) {
            return QC_OK;
        }
    }
    qc_describe(error, CAP_VARIABLE " is '%s'; unset it, or choose one of", escaped(name).text);
    for (size_t i = 0; i < LENGTH(choices); i++) {
        error_append(error, " %s", choices[i].name);
    }
    return QC_ERROR_VALUE;
}

/* Opens the best level from `least` to `most`. */
static qc_status open_best(size_t least, size_t most, const qc_backend **backend, qc_error *error) {
    pthread_once(&levels_once, find_levels);
    if (levels_present <= least) {
        return QC_FAIL(error, QC_ERROR_UNAVAILABLE,
                       "%s needs a processor with %s; the blas backend runs on any",
                       choices[least].name, choices[levels_present].needs);
    }
    size_t best = most < levels_present ? most : levels_present - 1;
    return host_backend_open(&backends[best], backend, error);
}

qc_status x86_backend_open(const qc_backend **backend, qc_error *error) {
    const char *cap = getenv(CAP_VARIABLE);
    size_t most = LENGTH(choices) - 1;
    if (cap && *cap) {
        TRY(find_level(cap, &most, error));
    }
    return open_best(0, most, backend, error);
}

qc_status x86_level_open(const char *name, const qc_backend **backend, qc_error *error) {
    size_t index;
    TRY(find_level(name, &index, error));
    return open_best(index, index, backend, error);
}
