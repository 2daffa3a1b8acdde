/* Prints the checker's power beside that of the usual pass rules: the table of docs/power.md. */
#include "base/clock.h"
#include "base/status.h"
#include "formats/format.h"
#include "studies/usual_rules.h"
#include "tests/specimens/grade.h"

#include <getopt.h>
#include <limits.h>

static const char usage[] =
    "usage: studies/power [-f SEEDS] [-s SEEDS] [-b SEED] [-k NAMES] [-o SET] [-p I/N] [-q] [-t]\n"
    "                     [-a WORD] SPECIMENS.so\n"
    "  -f, -s  how many seeds for each faulty (20) and each sound (200) kernel\n"
    "  -b      the first seed (0)\n"
    "  -k      only the kernels whose name has one of these texts, between commas\n"
    "  -o      only the kernels of one set: built-with, tuned-to or unseen\n"
    "  -p      only every Nth of the chosen kernels, from the Ith on, for parallel jobs\n"
    "  -q      quick runs, and without the usual pass rules\n"
    "  -a      only the groupwise products, which then declare these activations and may_skip\n"
    "  -t      only the faults that need --thorough, which are otherwise left out\n"
    "example: studies/power -f 20 -s 0 -k rare-race tests/specimens/.libs/cpu.so\n";

static const char *const origin_names[ORIGIN_COUNT] = {"built-with", "tuned-to", "unseen"};

typedef struct settings {
    int seeds[2]; /* faulty, sound */
    int first_seed;
    const char *name_parts;
    const char *origin;      /* NULL for all */
    const char *activations; /* may be NULL */
    int part, part_count;
    bool quick, thorough;
} settings;

/* Of one set of faulty kernels, or of the sound ones. */
typedef struct totals {
    int kernels, rejected, named, with_cause, misnamed;
    int products, products_rejected, rule_rejected[USUAL_RULE_COUNT];
} totals;

typedef struct results {
    totals faulty[ORIGIN_COUNT], sound;
} results;

/* A fault counts as caught or named only on every seed; a sound kernel as rejected on any. */
static qc_status measure(const specimen_set *set, const specimen *s, bool sound,
                         const settings *chosen, totals *sum, qc_error *error) {
    int seeds = chosen->seeds[sound];
    int failed = 0, named = 0, with_cause = 0, misnamed = 0;
    double start = monotonic_seconds();
    grade shown = {0};
    for (int i = 0; i < seeds; i++) {
        grade result;
        TRY(grade_specimen(set, s, chosen->first_seed + i, chosen->quick, &result, error));
        failed += result.failed;
        named += result.named;
        with_cause += result.has_cause;
        misnamed += result.misnamed;
        if (result.failed == sound || result.misnamed) {
            fprintf(stderr, "  seed %d: %s %s\n", chosen->first_seed + i,
                    result.failed ? "failed" : "passed", result.said);
        }
        shown = result;
    }
    fprintf(stderr,
            "%-34s failed on %d of %d, named on %d, by a cause on %d, misnamed on %d, %.1f s: %s\n",
            s->name, failed, seeds, named, with_cause, misnamed, monotonic_seconds() - start,
            shown.said);
    bool rejected = sound ? failed > 0 : failed == seeds;
    sum->kernels++;
    sum->rejected += rejected;
    sum->named += named == seeds;
    sum->with_cause += with_cause == seeds;
    sum->misnamed += misnamed > 0;
    if (!chosen->quick && usual_rules_apply(s)) {
        bool verdicts[USUAL_RULE_COUNT] = {false};
        qc_status status = apply_usual_rules(s, set->device, chosen->first_seed, verdicts, error);
        if (status != QC_OK) {
            /* A kernel that does not take the rules' one layer is left out of their table. */
            return status == QC_ERROR_UNSUPPORTED ? QC_OK : status;
        }
        sum->products++;
        sum->products_rejected += rejected;
        for (int rule = 0; rule < USUAL_RULE_COUNT; rule++) {
            sum->rule_rejected[rule] += verdicts[rule];
        }
    }
    return QC_OK;
}

static bool has_any_part(const char *name, const char *parts) {
    for (;; parts++) {
        size_t length = strcspn(parts, ",");
        if (memmem(name, strlen(name), parts, length)) {
            return true;
        }
        parts += length;
        if (*parts == '\0') {
            return false;
        }
    }
}

static bool is_chosen(const specimen *s, const settings *chosen) {
    if (chosen->activations && !format_find_product(format_find(s->kernel.format), s->kernel.op)) {
        return false;
    }
    return has_any_part(s->name, chosen->name_parts) && s->needs_thorough == chosen->thorough &&
           (!chosen->origin || strcmp(chosen->origin, origin_names[s->origin]) == 0);
}

static qc_status measure_all(const char *plugin, const settings *chosen, results *all,
                             qc_error *error) {
    specimen_set set;
    TRY(specimen_set_open(plugin, &set, error));
    int measured = 0;
    int seen = 0;
    for (int sound = 0; sound < 2; sound++) {
        for (const specimen *const *list = sound ? set.sound : set.faulty;
             chosen->seeds[sound] && *list; list++) {
            for (const specimen *s = *list; s->name; s++) {
                if (is_chosen(s, chosen) && seen++ % chosen->part_count == chosen->part - 1) {
                    totals *sum = sound ? &all->sound : &all->faulty[s->origin];
                    TRY(measure(&set, s, sound, chosen, sum, error));
                    measured++;
                }
            }
        }
    }
    return measured > 0
               ? QC_OK
               : QC_FAIL(error, QC_ERROR_VALUE,
                         "no kernel was measured; check -k, -o and -t, and give some seeds");
}

static void print_rules(const results *all) {
    printf("| pass rule |");
    for (int origin = 0; origin < ORIGIN_COUNT; origin++) {
        printf(" %s products caught, of %d |", origin_names[origin], all->faulty[origin].products);
    }
    printf(" sound products failed, of %d |\n| --- | --- | --- | --- | --- |\n| quantcheck |",
           all->sound.products);
    for (int origin = 0; origin < ORIGIN_COUNT; origin++) {
        printf(" %d |", all->faulty[origin].products_rejected);
    }
    printf(" %d |\n", all->sound.products_rejected);
    for (int rule = 0; rule < USUAL_RULE_COUNT; rule++) {
        printf("| %s |", usual_rule_names[rule]);
        for (int origin = 0; origin < ORIGIN_COUNT; origin++) {
            printf(" %d |", all->faulty[origin].rule_rejected[rule]);
        }
        printf(" %d |\n", all->sound.rule_rejected[rule]);
    }
}

static void print_sets(const results *all) {
    printf("\n| set | faults, in all operations | caught | named | named by a cause | misnamed |\n"
           "| --- | --- | --- | --- | --- | --- |\n");
    for (int origin = 0; origin < ORIGIN_COUNT; origin++) {
        const totals *sum = &all->faulty[origin];
        printf("| %s | %d | %d | %d | %d | %d |\n", origin_names[origin], sum->kernels,
               sum->rejected, sum->named, sum->with_cause, sum->misnamed);
    }
    printf("\n%d of %d sound kernels failed.\n", all->sound.rejected, all->sound.kernels);
}

static bool checker_erred(const results *all) {
    bool erred = all->sound.rejected > 0;
    for (int origin = 0; origin < ORIGIN_COUNT; origin++) {
        const totals *sum = &all->faulty[origin];
        erred |= sum->rejected < sum->kernels || sum->misnamed > 0;
    }
    return erred;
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

static bool read_part(char *text, settings *chosen) {
    char *slash = strchr(text, '/');
    if (!slash) {
        return false;
    }
    *slash = '\0';
    return read_count(text, &chosen->part) && read_count(slash + 1, &chosen->part_count) &&
           chosen->part >= 1 && chosen->part <= chosen->part_count;
}

static bool read_option(int option, settings *chosen) {
    switch (option) {
    case 'f':
    case 's':
        return read_count(optarg, &chosen->seeds[option == 's']);
    case 'b':
        return read_count(optarg, &chosen->first_seed);
    case 'k':
        chosen->name_parts = optarg;
        return true;
    case 'o':
        chosen->origin = optarg;
        return true;
    case 'p':
        return read_part(optarg, chosen);
    case 'a':
        chosen->activations = optarg;
        return setenv("QUANTCHECK_SPECIMEN_ACTIVATIONS", optarg, true) == 0;
    case 'q':
        chosen->quick = true;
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
    settings chosen = {.seeds = {20, 200}, .name_parts = "", .part = 1, .part_count = 1};
    int option;
    do {
        option = getopt_long(argc, argv, "f:s:b:k:o:p:a:qth", long_options, NULL);
    } while (read_option(option, &chosen));
    if (option != -1 || optind + 1 != argc) {
        fputs(usage, option == 'h' ? stdout : stderr);
        return option == 'h' ? 0 : 2;
    }
    results all = {0};
    qc_error error;
    if (measure_all(argv[optind], &chosen, &all, &error) != QC_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 2;
    }
    print_rules(&all);
    print_sets(&all);
    return checker_erred(&all);
}
