/* Tensors, text, files and JSON. */
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "base/threads.h"
#include "tests/support/tensors.h"

#include <cblas.h>
#include <stdlib.h>

START_TEST(convert_rounds_once_and_drops_the_stride) {
    double values[] = {1 + 0x1p-11 + 0x1p-40, -2, 99, 0.5, 65520, 99};
    qc_tensor strided = matrix_view(values, QC_F64, 2, 2);
    strided.row_stride = 3;
    qc_tensor half = {0};
    qc_tensor wide = {0};
    qc_error error;
    ASSERT_OK(qc_tensor_convert(&strided, QC_F16, &half, &error));
    qc_tensor expected_half =
        matrix_view((uint16_t[]){0x3c01, 0xc000, 0x3800, 0x7c00}, QC_F16, 2, 2);
    ASSERT_SAME(&half, &expected_half);
    ASSERT_OK(qc_tensor_convert(&half, QC_F64, &wide, &error));
    qc_tensor expected_wide = matrix_view((double[]){1 + 0x1p-10, -2, 0.5, INFINITY}, QC_F64, 2, 2);
    ASSERT_SAME(&wide, &expected_wide);
    qc_tensor_free(&wide);
    ASSERT_STATUS(qc_tensor_convert(&half, QC_I32, &wide, &error), QC_ERROR_DTYPE);
    qc_tensor_free(&half);
    ck_assert_ptr_null(half.data);
}
END_TEST

START_TEST(impossible_tensors_are_refused) {
    qc_error error;
    ASSERT_STATUS(qc_tensor_allocate(&(qc_tensor){.dtype = 99}, &error), QC_ERROR_DTYPE);
    ASSERT_STATUS(qc_tensor_allocate(&(qc_tensor){.dtype = QC_U8, .rank = 9}, &error),
                  QC_ERROR_SHAPE);
    qc_tensor negative = vector_view(NULL, QC_U8, -1);
    ASSERT_STATUS(qc_tensor_allocate(&negative, &error), QC_ERROR_SHAPE);
    qc_tensor empty_but_vast = {.dtype = QC_U8, .rank = 3, .shape = {0, INT64_MAX, INT64_MAX}};
    ASSERT_STATUS(qc_tensor_allocate(&empty_but_vast, &error), QC_ERROR_SHAPE);
    ck_assert_str_eq(qc_dtype_name(99), "none");
    ck_assert_str_eq(qc_status_name(99), "unknown");
}
END_TEST

START_TEST(elements_match_by_bits_but_any_nan_matches) {
    qc_tensor a = vector_view((uint16_t[]){0x0000, 0x7e00, 0x7e00}, QC_F16, 3);
    qc_tensor b = vector_view((uint16_t[]){0x8000, 0xfc01, 0x7c00}, QC_F16, 3);
    ck_assert(!tensor_elements_match(&a, &b, 0));
    ck_assert(tensor_elements_match(&a, &b, 1));
    ck_assert(!tensor_elements_match(&a, &b, 2));
}
END_TEST

START_TEST(escaping_keeps_text_and_defuses_the_rest) {
    static const char *const pairs[][2] = {
        {"caf\xc3\xa9 \xe6\xa8\xa1 \xf0\x9f\x98\x80", "caf\xc3\xa9 \xe6\xa8\xa1 \xf0\x9f\x98\x80"},
        {"\x1b[2J\n\x7f", "\\x1b[2J\\x0a\\x7f"},
        {"\xc2\x9b \xe2\x80\xae \xef\xbf\xbf", "\\u009b \\u202e \\uffff"},
        {"\xc0\x80", "\\xc0\\x80"},
        {"\xed\xa0\x80", "\\xed\\xa0\\x80"},
        {"\xf4\x90\x80\x80", "\\xf4\\x90\\x80\\x80"},
        {"cut \xe6\xa8", "cut \\xe6\\xa8"},
    };
    for (size_t i = 0; i < LENGTH(pairs); i++) {
        escaped_text result = escaped(pairs[i][0]);
        ck_assert_str_eq(result.text, pairs[i][1]);
    }
    char small[4];
    ck_assert_str_eq(qc_escape("ab\xc3\xa9", small, sizeof small), "ab");
}
END_TEST

START_TEST(xml_text_has_no_markup) {
    char text[100] = "";
    FILE *stream = fmemopen(text, sizeof text, "w");
    print_xml_escaped(stream, "<a b=\"&\">\n\x01");
    fclose(stream);
    ck_assert_str_eq(text, "&#60;a b=&#34;&#38;&#34;&#62;&#10;\\x01");
}
END_TEST

START_TEST(json_is_one_whole_value) {
    cJSON *root = NULL;
    qc_error error;
    ASSERT_STATUS(json_parse("{}\n x", 5, &root, &error), QC_ERROR_CORRUPT);
    ASSERT_CONTAINS(error.message, "line 2, column 2");
    ASSERT_STATUS(json_parse("[1,\0 2]", 7, &root, &error), QC_ERROR_CORRUPT);
    const char numbers[] = "[9007199254740991, 9007199254740993, 4.5, \"4\"]";
    ASSERT_OK(json_parse(numbers, sizeof numbers - 1, &root, &error));
    for (int i = 0; i < 4; i++) {
        int64_t value = 0;
        ck_assert_int_eq(json_integer(cJSON_GetArrayItem(root, i), &value), i == 0);
        ck_assert_int_eq(value, i == 0 ? 9007199254740991 : 0);
    }
    cJSON_Delete(root);
}
END_TEST

START_TEST(files_are_read_whole_or_refused) {
    char *bytes = NULL;
    size_t size = 0;
    qc_error error;
    ASSERT_OK(file_read(source_path("configure.ac"), 1 << 20, &bytes, &size, &error));
    ck_assert_uint_eq(strlen(bytes), size);
    free(bytes);
    ASSERT_STATUS(file_read(source_path("configure.ac"), size - 1, &bytes, &size, &error),
                  QC_ERROR_UNSUPPORTED);
    ASSERT_STATUS(file_read(source_path("base"), 1 << 20, &bytes, &size, &error), QC_ERROR_IO);
    ASSERT_STATUS(file_read("no\x1bsuch", 1, &bytes, &size, &error), QC_ERROR_IO);
    ASSERT_CONTAINS(error.message, "no\\x1bsuch: No such file");
}
END_TEST

START_TEST(the_last_serial_section_restores_the_blas_threads) {
    if (openblas_get_parallel() != OPENBLAS_THREAD) {
        SKIP_TEST("this OpenBLAS has no threads of its own");
    }
    openblas_set_num_threads(2);
    blas_serial_begin();
    blas_serial_begin();
    blas_serial_end();
    ck_assert_int_eq(openblas_get_num_threads(), 1);
    blas_serial_end();
    ck_assert_int_eq(openblas_get_num_threads(), 2);
}
END_TEST

int main(void) {
    return RUN_TESTS(convert_rounds_once_and_drops_the_stride, impossible_tensors_are_refused,
                     elements_match_by_bits_but_any_nan_matches,
                     escaping_keeps_text_and_defuses_the_rest, xml_text_has_no_markup,
                     json_is_one_whole_value, files_are_read_whole_or_refused,
                     the_last_serial_section_restores_the_blas_threads);
}
