/* Says what a file is when its first bytes are not a safetensors header's length. */
#include <ctype.h>
#include <inttypes.h>
#include <strings.h>

#include "base/status.h"
#include "checkpoint/safetensors.h"

static const problem_kind lfs_pointer = {QC_PROBLEM_ERROR, "lfs-pointer",
                                         "Run `git lfs install` and `git lfs pull` in the clone."};
static const problem_kind web_page = {
    QC_PROBLEM_ERROR, "web-page",
    "Download the raw file (on the Hub, /resolve/ and not /blob/), logged in if it is gated."};
static const problem_kind unknown_file = {
    QC_PROBLEM_ERROR, "unknown-file",
    "Give a checkpoint's folder or a .safetensors file. If this should be one, download it again."};

static bool begins(const void *bytes, size_t size, const char *magic) {
    return size >= strlen(magic) && memcmp(bytes, magic, strlen(magic)) == 0;
}

bool log_failed_download(problem_log *log, const char *file, const void *bytes, size_t size) {
    const unsigned char *text = bytes;
    size_t at = begins(text, size, "\xef\xbb\xbf") ? 3 : 0;
    while (at < size && isspace(text[at])) {
        at++;
    }
    if (begins(text + at, size - at, "version https://git-lfs")) {
        log_problem(log, &lfs_pointer, file, "", "this is a Git LFS pointer, not the file itself");
        return true;
    }
    if (size - at > 4 && text[at] == '<' && (isalpha(text[at + 1]) || strchr("!?", text[at + 1])) &&
        !memchr(text, 0, size)) {
        log_problem(log, &web_page, file, "", "this is an HTML page, not the file itself");
        return true;
    }
    return false;
}

bool has_container_suffix(const char *name) {
    static const char *const endings[] = {".gguf", ".onnx", ".bin", ".pt", ".pth", ".ckpt", ".h5"};
    const char *ending = strrchr(name, '.');
    bool found = false;
    for (size_t i = 0; ending && i < LENGTH(endings); i++) {
        found |= strcasecmp(ending, endings[i]) == 0;
    }
    return found;
}

static const char *other_container_name(const uint8_t *prefix, size_t size) {
    if (begins(prefix, size, "PK\3\4")) {
        return "a zip archive, as torch.save writes";
    }
    if (begins(prefix, size, "GGUF")) {
        return "a GGUF file";
    }
    if (begins(prefix, size, "\x89HDF")) {
        return "an HDF5 file";
    }
    bool pickle = size > 2 && prefix[0] == 0x80 && prefix[1] >= 2 && prefix[1] <= 5;
    return pickle ? "a Python pickle" : NULL;
}

static void explain(problem_log *log, const char *file, const uint8_t *prefix, int64_t file_size,
                    uint64_t length) {
    size_t size = file_size < PREFIX_BYTES ? (size_t)file_size : PREFIX_BYTES;
    /* A real header's length can spell any of the signatures. */
    bool has_header = size > 8 && prefix[8] == '{' && length >> 32 == 0;
    const char *other = has_header ? NULL : other_container_name(prefix, size);
    if (size == 0) {
        log_problem(log, &short_file, file, "", "the file is empty");
    } else if (log_failed_download(log, file, prefix, size)) {
        return;
    } else if (other) {
        log_problem(log, &unsupported_container, file, "", "this is %s, not safetensors", other);
    } else if (size < 8) {
        log_problem(log, &short_file, file, "", "truncated: %zu bytes are too short for a header",
                    size);
    } else if (length == 0) {
        log_problem(log, &short_file, file, "",
                    "the header is empty: the file begins with zeros, as an unfinished one does");
    } else if (length <= MAX_HEADER_BYTES) {
        log_problem(log, &short_file, file, "",
                    "truncated inside the header: %" PRId64 " of its %" PRIu64 " bytes are there",
                    file_size - 8, length);
    } else if (!has_header && has_container_suffix(file)) {
        log_problem(log, &unsupported_container, file, "", "this is a %s file, not safetensors",
                    strrchr(file, '.'));
    } else {
        log_problem(log, has_header ? &past_limit : &unknown_file, file, "",
                    "%sa header of %" PRIu64 " bytes is too large; the limit is %d",
                    has_header ? "" : "this does not look like safetensors: ", length,
                    MAX_HEADER_BYTES);
    }
}

size_t safetensors_header_size(problem_log *log, const char *file, const uint8_t *prefix,
                               int64_t file_size) {
    uint64_t length = 0;
    if (file_size >= 8) {
        memcpy(&length, prefix, sizeof length);
    }
    if (length > 0 && length <= MAX_HEADER_BYTES && length <= (uint64_t)file_size - 8) {
        return (size_t)length;
    }
    explain(log, file, prefix, file_size, length);
    return 0;
}
