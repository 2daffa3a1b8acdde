#include "tests/checkpoint/sample.h"

#include "base/file.h"
#include "base/json.h"
#include "base/random.h"
#include "base/tensor.h"
#include "checkpoint/folder.h"

#include <ftw.h>
#include <limits.h>
#include <sha2.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

const char *const fixtures[] = {"sym4",
                                "gptq-4bit-g32",
                                "gptq-4bit-actorder",
                                "gptq-3bit",
                                "gptq-8bit-sharded",
                                "gptq-v2-mixed",
                                "dashq-mixed",
                                "orbit-w4a4",
                                "int-packed",
                                "int-actorder",
                                "awq-gemm",
                                "awq-old-config",
                                "compressed-mixed",
                                "fp8-blocks",
                                "fp8-blocks-e8m0",
                                "fp8-compressed",
                                "fp8-modelopt",
                                "fp8-tensor",
                                "mxfp4-compressed",
                                "mxfp8-compressed",
                                "nvfp4-compressed",
                                "nvfp4-modelopt",
                                "nf4-bf16-storage",
                                "nf4-fp4",
                                "nf4-nested",
                                "int-w8a8"};

static char *with_double_quotes(pool *memory, const char *text) {
    char *copy = (char *)pool_print(memory, "%s", text);
    for (char *quote = copy; (quote = strchr(quote, '\''));) {
        *quote = '"';
    }
    return copy;
}

const qc_memory_file *sample_file(const sample *self, const char *file) {
    for (size_t i = 0; i < self->count; i++) {
        if (strcmp(self->files[i].name, file) == 0) {
            return &self->files[i];
        }
    }
    return NULL;
}

void sample_set(sample *self, const char *file, const void *bytes, size_t size) {
    const qc_memory_file *old = sample_file(self, file);
    size_t place = old ? (size_t)(old - self->files) : self->count++;
    ck_assert_uint_lt(place, LENGTH(self->files));
    self->files[place] = (qc_memory_file){pool_print(&self->memory, "%s", file),
                                          pool_text(&self->memory, bytes, size), size};
}

void edit_write(sample *self, const char *file, const char *text, const char *unused) {
    (void)unused;
    sample_set(self, file, with_double_quotes(&self->memory, text), strlen(text));
}

void edit_remove(sample *self, const char *file, const char *unused, const char *unused_too) {
    (void)unused, (void)unused_too;
    const qc_memory_file *old = sample_file(self, file);
    ck_assert_ptr_nonnull(old);
    self->files[old - self->files] = self->files[self->count - 1];
    self->count--;
}

void edit_replace(sample *self, const char *file, const char *old, const char *with) {
    const qc_memory_file *before = sample_file(self, file);
    const char *start = before->bytes;
    const char *found =
        memmem(start, before->size, with_double_quotes(&self->memory, old), strlen(old));
    ck_assert_msg(found, "%s lacks %s", file, old);
    size_t size = before->size + strlen(with) - strlen(old);
    char *after = pool_allocate(&self->memory, size, 1);
    char *end = mempcpy(after, start, found - start);
    end = mempcpy(end, with_double_quotes(&self->memory, with), strlen(with));
    memcpy(end, found + strlen(old), after + size - end);
    if (has_suffix(file, ".safetensors")) {
        *(uint64_t *)after += strlen(with) - strlen(old);
    }
    sample_set(self, file, after, size);
}

static void fill_with_hex(uint8_t *bytes, size_t size, const char *hex) {
    size_t period = strspn(hex, "0123456789abcdef") / 2;
    for (size_t i = 0; i < size; i++) {
        char digits[] = {hex[2 * (i % period)], hex[2 * (i % period) + 1], 0};
        bytes[i] = (uint8_t)strtol(digits, NULL, 16);
    }
}

static void set_safetensors(sample *self, const char *file, const char *json, const void *data,
                            size_t size) {
    uint64_t length = strlen(json);
    char *bytes = pool_allocate(&self->memory, 8 + length + size, 1);
    char *end = mempcpy(bytes, &length, 8);
    memcpy(mempcpy(end, with_double_quotes(&self->memory, json), length), data, size);
    sample_set(self, file, bytes, 8 + length + size);
}

void edit_header(sample *self, const char *file, const char *json, const char *hex) {
    uint8_t data[64];
    fill_with_hex(data, strlen(hex) / 2, hex);
    set_safetensors(self, file, json, data, strlen(hex) / 2);
}

void edit_tensors(sample *self, const char *file, const char *list, const char *unused) {
    (void)unused;
    static float data[1 << 18];
    rng generator = rng_seeded(test_seed(), 0);
    const char *json = "";
    size_t used = 0;
    char name[400];
    char dtype[16];
    char shape[64];
    char fill[130];
    for (int taken = 0;
         sscanf(list, "%399s %15s %63s %129[^;]%n", name, dtype, shape, fill, &taken) == 4;
         list += taken + (list[taken] == ';')) {
        const element_type *type = element_type_named(dtype);
        size_t count = 1;
        for (char *at = shape; *at != ']' && at[1] != ']';) {
            count *= strtoul(at + 1, &at, 10);
        }
        size_t size = count * type->bits / 8;
        uint8_t *bytes = (uint8_t *)data + used;
        ck_assert_uint_le(used + size, sizeof data);
        for (size_t i = 0; *fill == '~' && i < count; i++) {
            float value[1];
            store_float(value, type->dtype, 0, 0.05F * rng_gaussian(&generator));
            memcpy(bytes + i * type->bits / 8, value, type->bits / 8);
        }
        fill_with_hex(bytes, *fill == '~' ? 0 : size, fill);
        json =
            pool_print(&self->memory, "%s%s'%s':{'dtype':'%s','shape':%s,'data_offsets':[%zu,%zu]}",
                       json, *json ? "," : "", name, dtype, shape, used, used + size);
        used += size;
    }
    set_safetensors(self, file, pool_print(&self->memory, "{%s}", json), data, used);
}

void edit_poke(sample *self, const char *file, const char *tensor, const char *hex) {
    uint8_t *bytes = (uint8_t *)sample_file(self, file)->bytes;
    uint64_t length = 0;
    memcpy(&length, bytes, sizeof length);
    cJSON *header = cJSON_ParseWithLength((char *)bytes + 8, length);
    const cJSON *offsets = json_member(json_member(header, tensor), "data_offsets");
    ck_assert_msg(offsets, "%s lacks %s", file, tensor);
    size_t begin = offsets->child->valueint;
    size_t size = has_suffix(hex, "*") ? offsets->child->next->valueint - begin : strlen(hex) / 2;
    fill_with_hex(bytes + 8 + length + begin, size, hex);
    cJSON_Delete(header);
}

void edit_resave(sample *self, const char *file, const char *unused, const char *unused_too) {
    (void)unused, (void)unused_too;
    const qc_memory_file *before = sample_file(self, file);
    char *after = pool_allocate(&self->memory, before->size + 2, 2);
    char *end = stpcpy(after, "\xef\xbb\xbf");
    for (const char *at = before->bytes; *at; at++) {
        end = stpcpy(end, *at == '\n' ? "\r" : "");
        *end++ = *at;
    }
    sample_set(self, file, after, end - after);
}

const char *fixture_path(const char *name) {
    char relative[PATH_MAX / 2];
    snprintf(relative, sizeof relative, "tests/checkpoint/data/%s", name);
    return source_path(relative);
}

sample sample_make(const char *fixture, const edit edits[MAX_EDITS]) {
    sample self = {0};
    folder disk = {.path = fixture ? pool_print(&self.memory, "%s", fixture_path(fixture)) : NULL};
    name_list names = folder_list(&disk, &self.memory);
    for (size_t i = 0; i < names.count; i++) {
        const char *name =
            strcmp(names.items[i], "benchmark") != 0 ? names.items[i] : "benchmark/summary.json";
        char *bytes = NULL;
        size_t size = 0;
        qc_error error;
        ASSERT_OK(file_read(pool_print(&self.memory, "%s/%s", disk.path, name), SIZE_MAX, &bytes,
                            &size, &error));
        sample_set(&self, name, bytes, size);
        free(bytes);
    }
    for (int i = 0; edits && i < MAX_EDITS && edits[i].apply; i++) {
        edits[i].apply(&self, edits[i].file, edits[i].a, edits[i].b);
    }
    return self;
}

qc_checkpoint *sample_inspect(const sample *self) {
    qc_checkpoint *checkpoint = NULL;
    qc_error error;
    ASSERT_OK(qc_checkpoint_inspect_memory(self->files, self->count, &checkpoint, &error));
    return checkpoint;
}

void sample_save(const sample *self, const char *path) {
    pool memory = {0};
    mkdir(path, 0777);
    for (size_t i = 0; i < self->count; i++) {
        const char *name = self->files[i].name;
        if (strchr(name, '/')) {
            mkdir(pool_print(&memory, "%s/%.*s", path, (int)strcspn(name, "/"), name), 0777);
        }
        FILE *file = fopen(pool_print(&memory, "%s/%s", path, name), "wb");
        ck_assert_ptr_nonnull(file);
        fwrite(self->files[i].bytes, 1, self->files[i].size, file);
        ck_assert_int_eq(fclose(file), 0);
    }
    pool_free(&memory);
}

void expect_problems(const qc_checkpoint *checkpoint, const char *codes, const char *text,
                     size_t case_number) {
    pool memory = {0};
    const char *found = "";
    const char *said = "";
    const qc_problem *problem = NULL;
    for (size_t i = 0; (problem = qc_checkpoint_problem_at(checkpoint, i)); i++) {
        ck_assert(*problem->cause && *problem->remedy);
        if (!strstr(found, problem->code)) {
            found = pool_print(&memory, "%s%s%s", found, i ? " " : "", problem->code);
        }
        said = pool_print(&memory, "%s%s: %s: %s; ", said, problem->file, problem->tensor,
                          problem->cause);
    }
    ck_assert_msg(strcmp(found, codes) == 0 && (!text || strstr(said, text)),
                  "case %zu: wanted [%s] with \"%s\", got [%s]: %.700s", case_number, codes,
                  text ? text : "", found, said);
    pool_free(&memory);
}

void expect_verdicts(const verdict *cases, size_t count) {
    for (size_t i = 0; i < count; i++) {
        sample made = sample_make(cases[i].fixture, cases[i].edits);
        qc_checkpoint *checkpoint = sample_inspect(&made);
        expect_problems(checkpoint, cases[i].codes, cases[i].text, i);
        qc_checkpoint_close(checkpoint);
        pool_free(&made.memory);
    }
}

static char scratch_folder[PATH_MAX];

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static void remove_scratch_folder(void) {
    nftw(scratch_folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

void enter_scratch_folder(void) {
    char root[PATH_MAX];
    ck_assert_ptr_nonnull(realpath(source_path("."), root));
    setenv("srcdir", root, 1);
    if (*scratch_folder) {
        remove_scratch_folder();
    } else {
        atexit(remove_scratch_folder);
    }
    const char *parent = getenv("TMPDIR");
    snprintf(scratch_folder, sizeof scratch_folder, "%s/quantcheck-XXXXXX",
             parent ? parent : "/tmp");
    ck_assert(mkdtemp(scratch_folder) && chdir(scratch_folder) == 0);
}

void write_input(const char *fixture, const edit edits[MAX_EDITS]) {
    enter_scratch_folder();
    sample made = sample_make(fixture, edits);
    sample_save(&made, "in");
    pool_free(&made.memory);
}

qc_checkpoint *open_sound(const char *path) {
    qc_checkpoint *checkpoint = NULL;
    qc_error error;
    ASSERT_OK(qc_checkpoint_inspect(path, NULL, &checkpoint, &error));
    expect_problems(checkpoint, "", NULL, 0);
    return checkpoint;
}

const qc_converted_layer *reported(const qc_conversion *report, const char *name) {
    for (size_t i = 0; i < report->layer_count; i++) {
        if (strcmp(report->layers[i].info.name, name) == 0) {
            return &report->layers[i];
        }
    }
    ck_abort_msg("the report lacks %s", name);
    return NULL;
}

qc_tensor tensor_in(const char *path, const char *name) {
    qc_checkpoint *checkpoint = NULL;
    qc_tensor tensor;
    qc_error error;
    ASSERT_OK(qc_checkpoint_open(path, &checkpoint, &error));
    ASSERT_OK(qc_checkpoint_load_tensor(checkpoint, name, &tensor, &error));
    qc_checkpoint_close(checkpoint);
    return tensor;
}

double relative_distance(const char *from, const char *to, const char *name) {
    qc_tensor a = tensor_in(from, name);
    qc_tensor b = tensor_in(to, name);
    ck_assert(tensor_same_shape(&a, &b));
    double energy = 0;
    double lost = 0;
    for (int64_t i = 0; i < qc_tensor_count(&a); i++) {
        energy += pow(tensor_value(&a, i), 2);
        lost += pow(tensor_value(&a, i) - tensor_value(&b, i), 2);
    }
    qc_tensor_free(&a);
    qc_tensor_free(&b);
    return sqrt(lost / energy);
}

qc_conversion *quantize_input(qc_quantize_options options) {
    qc_conversion *report = NULL;
    qc_error error;
    ASSERT_OK(qc_checkpoint_quantize("in", &options, &(qc_destination){"out", .replace = true},
                                     &report, &error));
    qc_checkpoint_close(open_sound("out"));
    return report;
}

void dequantize_to_back(qc_dequantize_options options, const char *warning) {
    qc_conversion *report = NULL;
    qc_error error;
    ASSERT_OK(qc_checkpoint_dequantize("out", &options, &(qc_destination){"back", .replace = true},
                                       &report, &error));
    ck_assert_uint_eq(report->warning_count, warning != NULL);
    if (warning) {
        ASSERT_CONTAINS(report->warnings[0], warning);
    }
    qc_conversion_free(report);
}

const char *text_of(pool *memory, const char *path) {
    char *bytes = NULL;
    size_t size = 0;
    qc_error error;
    ASSERT_OK(file_read(path, SIZE_MAX, &bytes, &size, &error));
    const char *text = pool_text(memory, bytes, size);
    free(bytes);
    return text;
}

const char *real_config(pool *memory, const char *model, const char *file) {
    const char *path =
        source_path(pool_print(memory, "../shared/checkpoints/configs/%s/%s", model, file));
    return access(path, R_OK) == 0 ? text_of(memory, path) : NULL;
}

size_t layer_named(const qc_checkpoint *checkpoint, const char *name) {
    size_t index = 0;
    const qc_stored_layer *layer = NULL;
    while ((layer = qc_checkpoint_layer_at(checkpoint, index)) && strcmp(layer->name, name) != 0) {
        index++;
    }
    ck_assert_msg(layer, "there is no layer %s", name);
    return index;
}

static void hash_weight(const qc_checkpoint *checkpoint, size_t index, SHA2_CTX *hash) {
    qc_loaded_layer layer;
    qc_tensor weight;
    qc_tensor wide;
    qc_error error;
    ASSERT_OK(qc_checkpoint_load_layer(checkpoint, index, &layer, &error));
    ASSERT_OK(qc_loaded_layer_weight(&layer, qc_reference(), &weight, &error));
    ASSERT_OK(qc_tensor_convert(&weight, QC_F32, &wide, &error));
    SHA256Update(hash, wide.data, qc_tensor_bytes(&wide));
    qc_tensor_free(&wide);
    qc_tensor_free(&weight);
    qc_loaded_layer_free(&layer);
}

/* One hash covers all of a stack's experts. */
static void expect_weight(const qc_checkpoint *checkpoint, const cJSON *expected) {
    const cJSON *experts = json_member(expected, "experts");
    char name[256];
    snprintf(name, sizeof name, experts ? "%s.0" : "%s", json_text(expected, "name"));
    size_t index = layer_named(checkpoint, name);
    SHA2_CTX hash;
    SHA256Init(&hash);
    for (int i = 0; i < (experts ? experts->valueint : 1); i++) {
        hash_weight(checkpoint, index + i, &hash);
    }
    char hex[SHA256_DIGEST_STRING_LENGTH];
    ck_assert_str_eq(SHA256End(&hash, hex), json_text(expected, "sha256"));
    const qc_stored_layer *info = qc_checkpoint_layer_at(checkpoint, index);
    ck_assert_int_eq(info->experts, experts ? experts->valueint : 0);
    ck_assert_int_eq(info->in_features, json_member(expected, "in_features")->valueint);
    ck_assert_int_eq(info->out_features, json_member(expected, "out_features")->valueint);
    if (strcmp(info->format, "dense") != 0) {
        ck_assert_int_eq(info->bits, json_member(expected, "bits")->valueint);
    }
}

void expect_fixture_layer(const qc_checkpoint *checkpoint, const char *fixture, const char *name) {
    pool memory = {0};
    const char *path = fixture_path(pool_print(&memory, "%s.expected.json", fixture));
    cJSON *expected = cJSON_Parse(text_of(&memory, path));
    int checked = 0;
    for (const cJSON *layer = json_member(expected, "layers")->child; layer; layer = layer->next) {
        if (!name || strcmp(name, json_text(layer, "name")) == 0) {
            expect_weight(checkpoint, layer);
            checked++;
        }
    }
    ck_assert_int_gt(checked, 0);
    cJSON_Delete(expected);
    pool_free(&memory);
}

void expect_fixture_weights(const qc_checkpoint *checkpoint, const char *fixture) {
    expect_fixture_layer(checkpoint, fixture, NULL);
}

void expect_first_weight(const edit edits[MAX_EDITS], const float *expected, int64_t count) {
    sample made = sample_make(NULL, edits);
    qc_checkpoint *checkpoint = sample_inspect(&made);
    qc_loaded_layer layer;
    qc_tensor weight;
    qc_error error;
    ASSERT_OK(qc_checkpoint_load_layer(checkpoint, 0, &layer, &error));
    ASSERT_OK(qc_loaded_layer_weight(&layer, qc_reference(), &weight, &error));
    ck_assert_int_eq(qc_tensor_count(&weight), count);
    for (int64_t i = 0; i < count; i++) {
        ck_assert_float_eq(tensor_float(&weight, i), expected[i]);
    }
    qc_tensor_free(&weight);
    qc_loaded_layer_free(&layer);
    qc_checkpoint_close(checkpoint);
    pool_free(&made.memory);
}

void expect_config(const char *path, const char *json) {
    pool memory = {0};
    const char *text = text_of(&memory, path);
    cJSON *written = cJSON_Parse(text);
    cJSON *expected = cJSON_Parse(with_double_quotes(&memory, json));
    ck_assert_msg(cJSON_Compare(written, expected, true), "%s holds %.2000s", path, text);
    cJSON_Delete(written);
    cJSON_Delete(expected);
    pool_free(&memory);
}
