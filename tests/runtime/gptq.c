/* The exllama path and its scratch, and shards. */
#include "tests/runtime/support.h"

enum {
    N = 32,
    K = 128,
    GROUP = 32
};

static qc_tensor expected_of(const qc_call *gptq, qc_tensor x) {
    qc_call call = call_with(gptq, "gptq_v2", "gemm", "group_size", "qweight", "qzeros", "scales",
                             "g_idx", "bias", NULL);
    qc_set_input(&call, "x", x);
    return reference_output(&call, "y");
}

static qc_tensor buffer(const world *w, const char *name) {
    return *qc_array_tensor(qc_exllama_buffer(w->model, "gpu", name));
}

/* Whether a kernel has written to the buffer since the last look. */
static bool was_used(const world *w, const char *name) {
    qc_tensor scratch = buffer(w, name);
    bool used = false;
    for (int64_t i = 0; i < qc_tensor_count(&scratch); i++) {
        used |= tensor_float(&scratch, i) != 0;
        tensor_set_float(&scratch, i, 0);
    }
    return used;
}

START_TEST(post_init_allocates_the_scratch_that_exllama_uses) {
    world w = world_create(NULL);
    qc_call shuffled = gptq_description(N, K, GROUP, true);
    qc_call sequential = gptq_description(4 * N, 2 * K, GROUP, false);
    qc_module *act_order = add_layer(&w, "act_order", shuffled);
    qc_module *plain = add_layer(&w, "plain", sequential);
    add_layer(&w, "ragged", gptq_description(N, K, 48, false));
    int64_t count = 0;
    ASSERT_OK(qc_use_exllama(w.model, &count, &error));
    ck_assert_int_eq(count, 2);
    ASSERT_OK(qc_quant_post_init(w.model, 9, &error));
    qc_tensor temp_state = buffer(&w, "temp_state");
    qc_tensor temp_dq = buffer(&w, "temp_dq");
    ck_assert_str_eq(tensor_shape_text(&temp_state).text, "[9, 128]");
    ck_assert_str_eq(tensor_shape_text(&temp_dq).text, "[1, 32768]");
    size_t held = w.probe->bytes;

    for (int64_t m = 7; m <= 9; m++) {
        qc_tensor x = random_matrix(QC_F16, m, K);
        ASSERT_SAME(forward(act_order, x, NULL), expected_of(&shuffled, x));
        ck_assert(was_used(&w, "temp_state"));
        ck_assert_int_eq(was_used(&w, "temp_dq"), m >= 8);
        x = random_matrix(QC_F16, m, 2 * K);
        ASSERT_SAME(forward(plain, x, NULL), expected_of(&sequential, x));
        ck_assert(!was_used(&w, "temp_state"));
        ck_assert_int_eq(was_used(&w, "temp_dq"), m >= 8);
    }
    forward(qc_model_find(w.model, "ragged"), random_matrix(QC_F16, 1, K), NULL);
    ck_assert_uint_eq(w.probe->bytes, held);
    ck_assert_int_eq(spy_runs("gptq", "exllama"), 6);

    qc_tensor y;
    ASSERT_REFUSED(try_forward(act_order, array_of(NULL, random_matrix(QC_F16, 10, K)), &y, NULL),
                   QC_ERROR_STATE, "temp_state");
    ASSERT_CONTAINS(error.message, "max_input_length of at least 10");
    ASSERT_OK(qc_quant_post_init(w.model, 10, &error));
    qc_tensor x = random_matrix(QC_F16, 10, K);
    ASSERT_SAME(forward(act_order, x, NULL), expected_of(&shuffled, x));
    ck_assert_uint_eq(w.probe->bytes, held + K * 2);
    world_free(&w);
}
END_TEST

START_TEST(tuning_moves_the_threshold_and_fuses_the_gather) {
    world w = world_create(NULL);
    qc_call gptq = gptq_description(N, K, GROUP, true);
    qc_set_bool(&gptq, "use_exllama", true);
    qc_module *layer = add_layer(&w, "fc", gptq);
    qc_exllama_tuning tuning = {.matmul_recons_thd = 0, .matmul_fused_remap = true};
    ASSERT_STATUS(qc_set_exllama_tuning(w.model, &tuning, &error), QC_ERROR_STATE);
    ASSERT_OK(qc_quant_post_init(w.model, 2, &error));
    ASSERT_OK(qc_set_exllama_tuning(w.model, &tuning, &error));
    qc_tensor x = random_matrix(QC_F16, 20, K);
    ASSERT_SAME(forward(layer, x, NULL), expected_of(&gptq, x));
    ck_assert(!was_used(&w, "temp_dq") && !was_used(&w, "temp_state"));
    tuning.matmul_recons_thd = 2;
    ASSERT_OK(qc_set_exllama_tuning(w.model, &tuning, &error));
    forward(layer, random_matrix(QC_F16, 2, K), NULL);
    ck_assert(was_used(&w, "temp_dq"));
    tuning.matmul_recons_thd = -1;
    ASSERT_STATUS(qc_set_exllama_tuning(w.model, &tuning, &error), QC_ERROR_VALUE);
    world_free(&w);
}
END_TEST

START_TEST(exllama_refuses_what_it_cannot_run) {
    world w = world_create(NULL);
    qc_call gptq = gptq_description(N, K, GROUP, true);
    qc_module *layer = add_layer(&w, "attn.q", gptq);
    ASSERT_OK(qc_quant_post_init(w.model, 0, &error));
    ck_assert_ptr_null(qc_exllama_buffer(w.model, "gpu", "temp_dq"));
    ck_assert_uint_eq(w.probe->bytes, 0);

    ASSERT_OK(qc_use_exllama(w.model, NULL, &error));
    ASSERT_REFUSED(qc_module_prepare(layer, QC_F16, &error), QC_ERROR_STATE, "qc_quant_post_init");
    ASSERT_REFUSED(qc_quant_post_init(w.model, 0, &error), QC_ERROR_VALUE, "\"attn.q\"");
    ASSERT_OK(qc_quant_post_init(w.model, 1, &error));
    ASSERT_REFUSED(qc_module_prepare(layer, QC_BF16, &error), QC_ERROR_DTYPE, "only f16");
    qc_set_bool(&gptq, "use_exllama", true);
    qc_set_input(&gptq, "scales", converted(*qc_input(&gptq, "scales"), QC_BF16));
    ASSERT_REFUSED(qc_model_add_layer(w.model, "k", &gptq, NULL, &error), QC_ERROR_UNSUPPORTED,
                   "f16 scales");
    world_free(&w);
}
END_TEST

START_TEST(a_plan_refuses_impossible_shapes) {
    static const struct {
        qc_gptq_shape shape;
        qc_status status;
    } rows[] = {{{NULL, NULL, K, N, QC_SPLIT_NONE, 0, true, false}, QC_ERROR_VALUE},
                {{NULL, "gpu", K, N, QC_SPLIT_ROW, 0, true, false}, QC_ERROR_VALUE},
                {{NULL, "gpu", K, N, QC_SPLIT_COLUMN, 3, true, false}, QC_ERROR_SHAPE},
                {{NULL, "gpu", K, INT64_MAX, QC_SPLIT_NONE, 0, true, false}, QC_ERROR_SHAPE}};
    for (size_t i = 0; i < LENGTH(rows); i++) {
        qc_init_step *steps = NULL;
        size_t count = 0;
        ASSERT_REFUSED(qc_plan_post_init(&rows[i].shape, 1, 1, &steps, &count, &error),
                       rows[i].status, "module \"0\"");
    }
}
END_TEST

static void check_shards(bool act_order, bool exllama, qc_split split, int64_t parts) {
    enum {
        M = 9
    };
    world w = world_create(NULL);
    qc_call gptq = gptq_description(N, K, GROUP, act_order);
    qc_set_bool(&gptq, "use_exllama", exllama);
    qc_module *whole = add_layer(&w, "whole", gptq);
    qc_tensor x = random_matrix(exllama ? QC_F16 : QC_F32, M, K);
    double sums[M * N] = {0};
    for (int64_t rank = 0; rank < parts; rank++) {
        qc_module *shard = NULL;
        ASSERT_OK(qc_model_add_shard(w.model, (char[]){(char)('0' + rank), 0}, whole, split, parts,
                                     rank, &shard, &error));
        ASSERT_OK(qc_quant_post_init(w.model, M, &error));
        qc_tensor slice = x;
        if (split == QC_SPLIT_ROW) {
            slice.data = (char *)x.data + rank * K / parts * qc_dtype_bytes(x.dtype);
            slice.shape[1] = K / parts;
            slice.row_stride = K;
        }
        qc_trace trace;
        qc_tensor y = forward(shard, converted(slice, x.dtype), &trace);
        ck_assert_str_eq(trace.op,
                         exllama && !(act_order && split == QC_SPLIT_ROW) ? "exllama" : "gemm");
        int64_t columns = y.shape[1];
        for (int64_t i = 0; i < M * columns; i++) {
            sums[i / columns * N + rank * columns % N + i % columns] += tensor_value(&y, i);
        }
    }
    /* Each part of a row split is rounded on its own, by half a unit of x's precision. */
    double gap = distance(matrix_view(sums, QC_F64, M, N), expected_of(&gptq, x));
    ck_assert_double_le(gap, split == QC_SPLIT_ROW ? ldexp(2, -significand_bits(x.dtype)) : 0);
    world_free(&w);
}

START_TEST(shards_add_up_to_the_whole) {
    for (int variant = 0; variant < 16; variant++) {
        check_shards(variant & 1, variant & 2, variant & 4 ? QC_SPLIT_ROW : QC_SPLIT_COLUMN,
                     variant & 8 ? 4 : 2);
    }
}
END_TEST

START_TEST(an_illegal_shard_is_refused_by_name) {
    world w = world_create(NULL);
    qc_module *whole = add_layer(&w, "whole", gptq_description(N, K, GROUP, false));
    qc_module *dense = add_layer(&w, "dense", dense_description(N, K));
    ASSERT_REFUSED(qc_model_add_shard(w.model, "part", whole, QC_SPLIT_ROW, 8, 0, NULL, &error),
                   QC_ERROR_SHAPE, "\"whole\"");
    ASSERT_STATUS(qc_model_add_shard(w.model, "part", whole, QC_SPLIT_NONE, 2, 0, NULL, &error),
                  QC_ERROR_VALUE);
    ASSERT_STATUS(qc_model_add_shard(w.model, "part", dense, QC_SPLIT_ROW, 2, 0, NULL, &error),
                  QC_ERROR_STATE);
    ck_assert_ptr_null(qc_model_find(w.model, "part"));
    world_free(&w);
}
END_TEST

int main(void) {
    return RUN_TESTS(post_init_allocates_the_scratch_that_exllama_uses,
                     tuning_moves_the_threshold_and_fuses_the_gather,
                     exllama_refuses_what_it_cannot_run, a_plan_refuses_impossible_shapes,
                     shards_add_up_to_the_whole, an_illegal_shard_is_refused_by_name);
}
