/* The rotation: a permutation, sign flips, then a Hadamard transform of each block. */
#include "reference/orbit.h"
#include "reference/product.h"

#include <stdlib.h>

float orbit_rotation_scale(int64_t block) {
    return (float)(1.0 / sqrt((double)block));
}

static void hadamard(float *v, int64_t count, int64_t block) {
    for (int64_t h = 1; h < block; h *= 2) {
        for (int64_t i = 0; i < count; i++) {
            if ((i & h) == 0) {
                float sum = v[i] + v[i + h];
                v[i + h] = v[i] - v[i + h];
                v[i] = sum;
            }
        }
    }
    float scale = orbit_rotation_scale(block);
    for (int64_t i = 0; i < count; i++) {
        v[i] *= scale;
    }
}

void orbit_rotate(const qc_call *call, const float *x, float *y) {
    const int32_t *perm = input_data(call, "perm");
    const int8_t *signs = input_data(call, "signs");
    for (int64_t j = 0; j < call->k; j++) {
        y[j] = x[perm[j]] * (float)signs[j];
    }
    hadamard(y, call->k, int_param(call, "block"));
}

void orbit_unrotate(const qc_call *call, float *y, float *x) {
    const int32_t *perm = input_data(call, "perm");
    const int8_t *signs = input_data(call, "signs");
    hadamard(y, call->k, int_param(call, "block"));
    for (int64_t j = 0; j < call->k; j++) {
        x[perm[j]] = y[j] * (float)signs[j];
    }
}

static qc_status plan_block(qc_call *call, qc_error *error) {
    int64_t block = int_param(call, "block");
    if (block == 0) {
        block = call->k & -call->k;
        qc_set_int(call, "block", block);
    }
    if (!is_power_of_two(block)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "block is %" PRId64 "; expected a power of two",
                       block);
    }
    if (call->k % block != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "block %" PRId64 " does not divide K = %" PRId64,
                       block, call->k);
    }
    return QC_OK;
}

qc_status orbit_plan_rotation(qc_call *call, qc_error *error) {
    TRY(EXPECT(call, error, "perm", QC_BIT(QC_I32), call->k));
    TRY(EXPECT(call, error, "signs", QC_BIT(QC_I8), call->k));
    return plan_block(call, error);
}

qc_status orbit_check_rotation(const qc_call *call, qc_error *error) {
    const int32_t *perm = input_data(call, "perm");
    const int8_t *signs = input_data(call, "signs");
    bool *taken = calloc(call->k, sizeof *taken);
    qc_status status = taken ? QC_OK : OUT_OF_MEMORY(error);
    for (int64_t j = 0; status == QC_OK && j < call->k; j++) {
        if (perm[j] < 0 || perm[j] >= call->k || taken[perm[j]]) {
            status =
                QC_FAIL(error, QC_ERROR_VALUE,
                        "perm[%" PRId64 "] is %d, so perm is not a permutation of 0 to %" PRId64, j,
                        perm[j], call->k - 1);
        } else if (abs(signs[j]) != 1) {
            status = QC_FAIL(error, QC_ERROR_VALUE, "signs[%" PRId64 "] is %d; expected 1 or -1", j,
                             signs[j]);
        } else {
            taken[perm[j]] = true;
        }
    }
    free(taken);
    return status;
}

static qc_status plan_rotate(qc_call *call, qc_error *error) {
    TRY(orbit_plan_tokens(call, QC_BIT(QC_F32), error));
    TRY(orbit_plan_rotation(call, error));
    DECLARE(call, "y", QC_F32, call->m, call->k);
    return QC_OK;
}

static qc_status rotate(const qc_call *call, qc_error *error) {
    float *y = output_data(call, "y");
    float *row = allocate_rows(call, 1);
    if (!row) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t m = 0; m < call->m; m++) {
        load_row(qc_input(call, "x"), m, row);
        if (int_param(call, "inverse")) {
            orbit_unrotate(call, row, y + m * call->k);
        } else {
            orbit_rotate(call, row, y + m * call->k);
        }
    }
    free(row);
    return QC_OK;
}

/* MT19937, which is PyTorch's CPU generator. */
enum {
    TWISTER_WORDS = 624,
    TWISTER_SHIFT = 397
};

typedef struct twister {
    uint32_t state[TWISTER_WORDS];
    int next;
} twister;

static void twister_seed(twister *generator, uint32_t seed) {
    uint32_t *s = generator->state;
    s[0] = seed;
    for (uint32_t i = 1; i < TWISTER_WORDS; i++) {
        s[i] = 1812433253u * (s[i - 1] ^ s[i - 1] >> 30) + i;
    }
    generator->next = 0;
}

static uint32_t twister_draw(twister *generator) {
    uint32_t *s = generator->state;
    int i = generator->next;
    generator->next = (i + 1) % TWISTER_WORDS;
    uint32_t t = (s[i] & 0x80000000) | (s[generator->next] & 0x7fffffff);
    t = s[i] = s[(i + TWISTER_SHIFT) % TWISTER_WORDS] ^ t >> 1 ^ (t & 1 ? 0x9908b0df : 0);
    t ^= t >> 11;
    t ^= t << 7 & 0x9d2c5680;
    t ^= t << 15 & 0xefc60000;
    return t ^ t >> 18;
}

static qc_status plan_rotation_from_seed(qc_call *call, qc_error *error) {
    call->k = int_param(call, "dim");
    if (call->k < 1 || call->k > INT32_MAX) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "dim is %" PRId64 "; expected 1 to 2^31 - 1",
                       call->k);
    }
    TRY(plan_block(call, error));
    DECLARE(call, "perm", QC_I32, call->k);
    DECLARE(call, "signs", QC_I8, call->k);
    DECLARE(call, "block", QC_I32, 1);
    DECLARE(call, "scale", QC_F32, 1);
    return QC_OK;
}

/* OrbitQuant draws its rotation with PyTorch, so this takes the same draws in the same order: a
 * Fisher-Yates shuffle from the front, and then one draw for each sign. */
static qc_status rotation_from_seed(const qc_call *call, qc_error *error) {
    (void)error;
    int32_t *perm = output_data(call, "perm");
    int8_t *signs = output_data(call, "signs");
    twister generator;
    twister_seed(&generator, (uint32_t)int_param(call, "seed"));
    for (int32_t i = 0; i < call->k; i++) {
        perm[i] = i;
    }
    for (int64_t i = 0; i + 1 < call->k; i++) {
        int64_t other = i + twister_draw(&generator) % (call->k - i);
        int32_t displaced = perm[i];
        perm[i] = perm[other];
        perm[other] = displaced;
    }
    for (int64_t j = 0; j < call->k; j++) {
        signs[j] = twister_draw(&generator) % 2 ? 1 : -1;
    }
    int64_t block = int_param(call, "block");
    *(int32_t *)output_data(call, "block") = (int32_t)block;
    *(float *)output_data(call, "scale") = orbit_rotation_scale(block);
    return QC_OK;
}

const operation orbit_rotation_from_seed_operation = {
    .info = {.name = "rotation_from_seed",
             .kind = QC_OP_SETUP,
             .params = {REQUIRED_INT("dim"), INT_PARAM("seed", 0), ORBIT_BLOCK},
             .outputs = {{"perm"}, {"signs"}, {"block"}, {"scale"}}},
    .plan = plan_rotation_from_seed,
    .run = rotation_from_seed,
};

const operation orbit_rotate_operation = {
    .info = {.name = "rotate",
             .kind = QC_OP_EXACT,
             .params = {ORBIT_BLOCK, BOOL_PARAM("inverse", false)},
             .inputs = {{"x"}, ORBIT_ROTATION},
             .outputs = {{"y"}}},
    .plan = plan_rotate,
    .check_tables = orbit_check_rotation,
    .run = rotate,
};
