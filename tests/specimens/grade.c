#include "tests/specimens/grade.h"

#include "base/json.h"
#include "base/status.h"

#include <dlfcn.h>
#include <quantcheck/verify.h>
#include <stdlib.h>

qc_status specimen_set_open(const char *plugin, specimen_set *set, qc_error *error) {
    void *library = dlopen(plugin, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return QC_FAIL(error, QC_ERROR_IO, "%s; `make check` builds the specimens", dlerror());
    }
    *set = (specimen_set){plugin, dlsym(library, "specimen_device"),
                          dlsym(library, "faulty_specimens"), dlsym(library, "sound_specimens")};
    return set->device && set->faulty && set->sound
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_VALUE,
                         "%s has no specimens; give tests/specimens/.libs/cpu.so or "
                         "tests/specimens/gpu.so",
                         plugin);
}

static bool lists(const char *words, const char *id) {
    size_t length = strlen(id);
    for (const char *at = words; at && (at = strstr(at, id)); at += length) {
        if ((at == words || at[-1] == ' ') && (at[length] == ' ' || at[length] == '\0')) {
            return true;
        }
    }
    return false;
}

/* Other patterns give the sizes and places at which outputs were seen to be wrong, which any fault
 * has. These say what the fault is, so they can be wrong as a cause can. */
static bool names_a_fault(const char *pattern) {
    return strncmp(pattern, "only-", 5) == 0 || strncmp(pattern, "reads-", 6) == 0 ||
           lists("unwritten out-of-bounds differs-between-calls one-code nan-lost spare-bits",
                 pattern);
}

static void note(grade *result, const char *id, bool is_true, bool is_claim) {
    size_t used = strlen(result->said);
    snprintf(result->said + used, sizeof result->said - used, "%s%s%s", used ? " " : "", id,
             is_claim && !is_true ? "(wrong)" : "");
    result->named |= is_true;
    result->misnamed |= is_claim && !is_true;
}

static void grade_finding(const specimen *s, const cJSON *finding, grade *result) {
    const char *cause = json_text(json_member(finding, "cause"), "id");
    if (cause) {
        note(result, cause, lists(s->causes, cause), !lists("none several", cause));
        result->has_cause |= lists(s->causes, cause);
    }
    bool has_reason_for_none =
        lists(s->patterns, "unwritten") || lists(s->patterns, "did-not-recur");
    result->miscalculates |=
        lists("wrong unrepeatable stale", json_text(finding, "verdict")) && !has_reason_for_none;
    const cJSON *pattern = NULL;
    cJSON_ArrayForEach(pattern, json_member(finding, "patterns")) {
        const char *id = json_text(pattern, "id");
        note(result, id, lists(s->patterns, id), names_a_fault(id));
    }
}

qc_status grade_specimen(const specimen_set *set, const specimen *s, uint64_t seed, bool quick,
                         grade *result, qc_error *error) {
    setenv("QUANTCHECK_SPECIMEN", s->name, true);
    qc_verify_options options = {.plugin = set->plugin,
                                 .seed = seed,
                                 .fail_fast = true,
                                 .quick = quick,
                                 .thorough = s->needs_thorough};
    qc_report *report = NULL;
    TRY(qc_verify(&options, &report, error));
    qc_tally tally = qc_report_tally(report);
    char *text = qc_report_render(report, QC_REPORT_JSON);
    cJSON *root = cJSON_Parse(text);
    *result = (grade){.failed = tally.failed > 0};
    const cJSON *finding = NULL;
    cJSON_ArrayForEach(finding, json_member(root, "findings")) {
        grade_finding(s, finding, result);
    }
    cJSON_Delete(root);
    qc_free(text);
    qc_report_free(report);
    return tally.passed + tally.failed > 0 ? QC_OK : QC_FAIL(error, QC_ERROR_STATE, "no case ran");
}
