/* Prints the checker's power beside that of the usual pass rules: the table of docs/power.md. */
#include "base/status.h"
#include "bench/usual_rules.h"
#include "tests/kernels/grade.h"

#include <getopt.h>
#include <limits.h>

static const char usage[] =
    "usage: bench/power [-f SEEDS] [-s SEEDS] [-b SEED] [-k NAME] [-t] SPECIMENS.so\n"
    "  -f, -s  how many seeds for each faulty (20) and each sound (200) kernel\n"
    "  -b      the first seed (0)\n"
    "  -k      only the kernels whose name has this text\n"
    "  -t      only the faults that need --thorough, which are otherwise left out\n"
    "example: bench/power -f 20 -s 0 -k rare-race tests/kernels/.libs/cpu.so\n";

typedef struct settings {
    int seeds[2]; /* faulty, sound */
    int first_seed;
    const char *name_part;
    bool thorough;
} settings;

/* Of the faulty kernels, or of the sound ones. */
typedef struct totals {
    int kernels, rejected, named, misnamed;
    int products, products_rejected, rule_rejected[USUAL_RULE_COUNT];
} totals;

/* A fault counts as caught or named only on every seed; a sound kernel as rejected on any. */
static qc_status measure(const specimen_set *set, const specimen *s, bool sound,
                         const settings *chosen, totals *sum, qc_error *error) {
    int seeds = chosen->seeds[sound];
    int failed = 0, named = 0, misnamed = 0;
    grade shown = {0};
    for (int i = 0; i < seeds; i++) {
        grade result;
        TRY(grade_specimen(set, s, chosen->first_seed + i, &result, error));
        failed += result.failed;
        named += result.named;
        misnamed += result.misnamed;
        if (result.failed == sound || result.misnamed) {
            fprintf(stderr, "  seed %d: %s %s\n", chosen->first_seed + i,
                    result.failed ? "failed" : "passed", result.said);
        }
        shown = result;
    }
    fprintf(stderr, "%-30s failed on %d of %d, named on %d: %s\n", s->name, failed, seeds, named,
            shown.said);
    bool rejected = sound ? failed > 0 : failed == seeds;
    sum->kernels++;
    sum->rejected += rejected;
    sum->named += named == seeds;
    sum->misnamed += misnamed > 0;
    if (usual_rules_apply(s)) {
        bool verdicts[USUAL_RULE_COUNT] = {false};
        TRY(apply_usual_rules(s, set->device, chosen->first_seed, verdicts, error));
        sum->products++;
        sum->products_rejected += rejected;
        for (int rule = 0; rule < USUAL_RULE_COUNT; rule++) {
            sum->rule_rejected[rule] += verdicts[rule];
        }
    }
    return QC_OK;
}

static qc_status measure_all(const char *plugin, const settings *chosen, totals sums[2],
                             qc_error *error) {
    specimen_set set;
    TRY(specimen_set_open(plugin, &set, error));
    for (int sound = 0; sound < 2; sound++) {
        for (const specimen *const *list = sound ? set.sound : set.faulty;
             chosen->seeds[sound] && *list; list++) {
            for (const specimen *s = *list; s->name; s++) {
                if (strstr(s->name, chosen->name_part) && s->needs_thorough == chosen->thorough) {
                    TRY(measure(&set, s, sound, chosen, &sums[sound], error));
                }
            }
        }
    }
    return sums[0].kernels + sums[1].kernels > 0
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_VALUE,
                         "no kernel was measured; check -k and -t, and give some seeds");
}

static void print_table(const totals *faulty, const totals *sound) {
    printf("| pass rule | faulty products caught, of %d | sound products failed, of %d |\n| --- | "
           "--- | --- |\n",
           faulty->products, sound->products);
    printf("| quantcheck | %d | %d |\n", faulty->products_rejected, sound->products_rejected);
    for (int rule = 0; rule < USUAL_RULE_COUNT; rule++) {
        printf("| %s | %d | %d |\n", usual_rule_names[rule], faulty->rule_rejected[rule],
               sound->rule_rejected[rule]);
    }
    printf("\nAll operations: %d of %d faults caught, %d named, %d misnamed; %d of %d sound "
           "kernels failed.\n",
           faulty->rejected, faulty->kernels, faulty->named, faulty->misnamed, sound->rejected,
           sound->kernels);
}

static bool read_count(const char *text, int *count) {
    char *end = NULL;
    long value = strtol(text, &end, 10);
    *count = (int)value;
    if (end == text || *end || value < 0 || value > INT_MAX / 2) {
        fprintf(stderr, "'%s' is no count; give a whole number from 0 to 2^30 - 1\n", text);
        return false;
    }
    return true;
}

static bool read_option(int option, settings *chosen) {
    switch (option) {
    case 'f':
    case 's':
        return read_count(optarg, &chosen->seeds[option == 's']);
    case 'b':
        return read_count(optarg, &chosen->first_seed);
    case 'k':
        chosen->name_part = optarg;
        return true;
    case 't':
        chosen->thorough = true;
        return true;
    default:
        return false;
    }
}

int main(int argc, char **argv) {
    static const struct option long_options[] = {{"help", .val = 'h'}, {0}};
    settings chosen = {.seeds = {20, 200}, .name_part = ""};
    int option;
    do {
        option = getopt_long(argc, argv, "f:s:b:k:th", long_options, NULL);
    } while (read_option(option, &chosen));
    if (option != -1 || optind + 1 != argc) {
        fputs(usage, option == 'h' ? stdout : stderr);
        return option == 'h' ? 0 : 2;
    }
    totals sums[2] = {0};
    qc_error error;
    if (measure_all(argv[optind], &chosen, sums, &error) != QC_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 2;
    }
    print_table(&sums[0], &sums[1]);
    return sums[0].rejected < sums[0].kernels || sums[0].misnamed > 0 || sums[1].rejected > 0;
}
