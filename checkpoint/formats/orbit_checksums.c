/* Holds an artifact's files to the checksums in its manifest and in SHA256SUMS. */
#include "checkpoint/formats/orbit.h"

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/digest.h"

#include <stdlib.h>
#include <strings.h>

enum {
    MAX_SUMS = 100000
};

static const problem_kind bad_checksum = {
    QC_PROBLEM_ERROR, "checksum",
    "Download the file again. If you changed it on purpose, update its checksums."};
static const problem_kind resaved_text = {
    QC_PROBLEM_WARNING, "resaved-text",
    "OrbitQuant's loader will refuse it; restore the file, or clone with core.autocrlf=false."};
static const problem_kind incomplete_artifact = {
    QC_PROBLEM_WARNING, "incomplete-artifact",
    "It is not needed to decode the weights, but OrbitQuant's loader wants it; download it too."};

/* What the loader demands beyond the files that decoding needs. */
static const char *const demanded[] = {ORBIT_SUMS, "model_index.json", "README.md", "prompts.json",
                                       "benchmark/summary.json"};

typedef struct stated_sum {
    const char *path;
    const char *hex; /* NULL if the file need only exist */
    const char *stated_in;
} stated_sum;

typedef LIST(stated_sum) sum_list;

static void add_sum(qc_checkpoint *checkpoint, sum_list *sums, stated_sum sum) {
    sum.path = without_dot_slash(sum.path);
    if (folder_admits(&checkpoint->files, sum.stated_in, sum.path)) {
        LIST_ADD(&checkpoint->log.memory, *sums, sum);
    }
}

static void parse_sums(qc_checkpoint *checkpoint, char *text, sum_list *sums) {
    problem_log *log = &checkpoint->log;
    char *rest = text + (strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0);
    size_t count = 0;
    for (char *line = NULL; (line = strtok_r(rest, "\r\n", &rest));) {
        if (++count > MAX_SUMS) {
            log_problem(log, &past_limit, ORBIT_SUMS, "", "it passes the limit of %d lines",
                        MAX_SUMS);
            return;
        }
        if (strspn(line, "0123456789abcdefABCDEF") != 64 || line[64] != ' ' ||
            (line[65] != ' ' && line[65] != '*')) {
            log_problem(log, &bad_checksum, ORBIT_SUMS, "",
                        "\"%.100s\" is not a SHA-256 checksum, two spaces and a path", line);
            return;
        }
        add_sum(checkpoint, sums,
                (stated_sum){pool_print(&log->memory, "%s", line + 66),
                             pool_text(&log->memory, line, 64), ORBIT_SUMS});
    }
}

static sum_list gather_sums(qc_checkpoint *checkpoint) {
    sum_list sums = {0};
    settings manifest = checkpoint_config(checkpoint, ORBIT_MANIFEST);
    config_map listed = config_map_of(&manifest, setting_object(&manifest, "checksums"));
    for (size_t i = 0; i < listed.count; i++) {
        const char *hex = cJSON_GetStringValue(listed.items[i].value);
        add_sum(checkpoint, &sums,
                (stated_sum){listed.items[i].name, hex ? hex : "", ORBIT_MANIFEST});
    }
    size_t size = 0;
    char *text = folder_has(&checkpoint->files, ORBIT_SUMS)
                     ? folder_read_text(&checkpoint->files, ORBIT_SUMS, &size)
                     : NULL;
    if (text) {
        parse_sums(checkpoint, text, &sums);
    }
    free(text);
    for (size_t i = 0; i < LENGTH(demanded); i++) {
        add_sum(checkpoint, &sums, (stated_sum){demanded[i], NULL, ""});
    }
    LIST_SORT(sums, compare_names);
    return sums;
}

static const stated_sum *first_differing(const stated_sum *sum, const stated_sum *end,
                                         const digest *actual) {
    while (sum < end && (!sum->hex || strcasecmp(sum->hex, actual->hex) == 0)) {
        sum++;
    }
    return sum < end ? sum : NULL;
}

/* All of [first, end) are about one file, which is hashed once. */
static void check_file(qc_checkpoint *checkpoint, const stated_sum *first, const stated_sum *end) {
    problem_log *log = &checkpoint->log;
    const qc_progress *progress = &checkpoint->options.progress;
    if (!folder_has(&checkpoint->files, first->path)) {
        bool is_decoded =
            has_suffix(first->path, WEIGHTS_SUFFIX) || strcmp(first->path, ORBIT_CONFIG) == 0;
        if (is_decoded && log->errors == 0) { /* otherwise reading it has said so */
            log_problem(log, &missing_file, first->path, "",
                        "%s has its checksum, but the file is missing", first->stated_in);
        } else if (!is_decoded) {
            log_problem(log, &incomplete_artifact, first->path, "", "the file is missing");
        }
        return;
    }
    digest actual = {""};
    const source *file =
        first_differing(first, end, &actual) ? folder_open(&checkpoint->files, first->path) : NULL;
    if (!file || !log_status(log, source_digest(file, false, progress, &actual, &log->error))) {
        return;
    }
    const stated_sum *wrong = first_differing(first, end, &actual);
    digest as_text = actual;
    if (!wrong || (!has_suffix(first->path, WEIGHTS_SUFFIX) &&
                   !log_status(log, source_digest(file, true, progress, &as_text, &log->error)))) {
        return;
    }
    if (!first_differing(first, end, &as_text)) {
        log_problem(log, &resaved_text, first->path, "",
                    "its checksum differs, but only because it gained a BOM or CRLF line ends");
    } else {
        log_problem(log, &bad_checksum, first->path, "",
                    "its SHA-256 checksum differs: it is %s, but %s says %.64s", actual.hex,
                    wrong->stated_in, wrong->hex);
    }
}

void orbit_check_files(qc_checkpoint *checkpoint) {
    if (!folder_has(&checkpoint->files, ORBIT_MANIFEST) || checkpoint->log.foreign ||
        (checkpoint->one_file && checkpoint->quantized_count == 0)) {
        return;
    }
    sum_list sums = gather_sums(checkpoint);
    for (size_t first = 0, end = 0; first < sums.count && !log_stopped(&checkpoint->log);
         first = end) {
        while (end < sums.count && compare_names(&sums.items[first], &sums.items[end]) == 0) {
            end++;
        }
        check_file(checkpoint, &sums.items[first], &sums.items[end]);
    }
}
