#include "checkpoint/shard_index.h"

#include "checkpoint/config.h"

static const problem_kind bad_index = {
    QC_PROBLEM_ERROR, "bad-index",
    "Download the index again. If this file is no index, give the checkpoint's folder."};

static bool parse_weight_map(problem_log *log, scanner *json, shard_index *index) {
    span tensor;
    span file;
    span last_file = {0};
    index_entry entry = {0};
    index->entries.count = 0;
    scan_open(json, '{');
    while (scan_member(json, &tensor) && scan_string(json, &file)) {
        if (index->entries.count == MAX_TENSORS) {
            return false;
        }
        if (!entry.file || file.size != last_file.size ||
            memcmp(file.text, last_file.text, file.size) != 0) {
            entry.file = without_dot_slash(span_keep(file, &log->memory));
            last_file = file;
        }
        entry.tensor = span_keep(tensor, &log->memory);
        entry.place = index->entries.count;
        LIST_ADD(&log->memory, index->entries, entry);
    }
    return true;
}

static int by_tensor_then_place(const void *left, const void *right) {
    const index_entry *a = left;
    const index_entry *b = right;
    int order = strcmp(a->tensor, b->tensor);
    return order ? order : (a->place > b->place) - (a->place < b->place);
}

static void keep_last_of_each_tensor(problem_log *log, const char *file, shard_index *index) {
    LIST_SORT(index->entries, by_tensor_then_place);
    index_entry *entries = index->entries.items;
    size_t kept = 0;
    for (size_t i = 0; i < index->entries.count; i++) {
        if (kept > 0 && strcmp(entries[kept - 1].tensor, entries[i].tensor) == 0) {
            kept--;
            if (strcmp(entries[kept].file, entries[i].file) != 0) {
                log_problem(log, &duplicate_name, file, entries[i].tensor,
                            "the index gives this tensor two files; the last is used");
            }
        }
        entries[kept++] = entries[i];
    }
    index->entries.count = kept;
}

static void list_files(pool *memory, shard_index *index) {
    for (size_t i = 0; i < index->entries.count; i++) {
        const char *file = index->entries.items[i].file;
        if (i == 0 || file != index->entries.items[i - 1].file) {
            LIST_ADD(memory, index->files, file);
        }
    }
    sort_distinct(&index->files);
}

bool shard_index_parse(problem_log *log, const char *file, const char *text, size_t size,
                       shard_index *index) {
    *index = (shard_index){0};
    scanner json = scan_leniently(text, size, NULL);
    span key;
    scan_open(&json, '{');
    while (scan_member(&json, &key)) {
        if (!span_is(key, "weight_map")) {
            scan_value(&json);
        } else if (!parse_weight_map(log, &json, index)) {
            return log_problem(log, &past_limit, file, "",
                               "the index passes the limit of %d tensors", MAX_TENSORS);
        }
    }
    if (!scan_end(&json)) {
        return log_json_fault(log, file, &json);
    }
    if (index->entries.count == 0) {
        return log_problem(log, &bad_index, file, "", "the weight_map is missing or empty");
    }
    keep_last_of_each_tensor(log, file, index);
    list_files(&log->memory, index);
    return index->files.count <= MAX_SHARDS ||
           log_problem(log, &past_limit, file, "", "the index passes the limit of %d shards",
                       MAX_SHARDS);
}
