#include "cli/checkpoints.h"

#include <math.h>

enum {
    ROWS_SHOWN = 20,
    SIDES = 2,
    LEAST_SHARE_WITH_EXPONENT = 1000 /* a longer percentage would not fit its column */
};

static const char help[] =
    "usage: quantcheck compare A B [OPTION]...\n\n"
    "Gives each layer's distance |B - A| / |A| between two checkpoints of one model, worst first.\n"
    "Each may be dense or quantized, safetensors or GGUF. A layer that is far beyond what its\n"
    "format explains is marked, and the mistake is named if a simple one accounts for it.\n"
    "The exit status is 1 if a layer is marked or missing, and 2 if one cannot be decoded.\n\n"
    "  --layers             list every layer, not only the worst and the marked\n"
    "  --json               print one JSON object, with every layer\n" CHECKPOINT_FORMAT_HELP "\n"
    "example:\n  quantcheck compare model model-Q4_K_M.gguf\n";

static const struct option long_options[] = {
    {"layers", no_argument, NULL, 'l'}, CHECKPOINT_FORMAT_OPTION, COMMON_OPTIONS};

static const char *const side_names[SIDES] = {"A", "B"};

/* Norms and biases are many, and say nothing unless they are wrong. */
static bool is_shown(const qc_compared_layer *layer) {
    return !layer->is_vector || layer->is_marked;
}

static label percent_label(double share) {
    label result = {"-"};
    if (!isnan(share)) {
        snprintf(result.text, sizeof result.text,
                 share < LEAST_SHARE_WITH_EXPONENT ? "%.2f%%" : "%.2g%%", 100 * share);
    }
    return result;
}

static void show_row(const qc_compared_layer *layer) {
    char formats[64];
    snprintf(formats, sizeof formats, "%s, %s", layer->formats[0], layer->formats[1]);
    printf("%c %9s %9s  %-18s ", layer->is_marked ? '!' : ' ',
           percent_label(layer->relative_error).text, percent_label(layer->expected_error).text,
           formats);
    show_text(stdout, layer->name);
    putchar('\n');
}

static void show_table(const qc_comparison *report, bool all) {
    size_t listed = 0;
    size_t left_out = 0;
    for (const qc_compared_layer *layer = report->layers;
         layer < report->layers + report->layer_count; layer++) {
        if (!is_shown(layer)) {
            continue;
        }
        if (listed++ == 0) {
            printf("  %9s %9s  %-18s %s\n", "distance", "expected", "A, B", "layer");
        }
        if (all || listed <= ROWS_SHOWN || layer->is_marked) {
            show_row(layer);
        } else {
            left_out++;
        }
    }
    if (left_out > 0) {
        printf("  and %zu closer layer%s, which --layers lists\n", left_out, plural(left_out));
    }
}

static void show_marks(const qc_comparison *report, bool all) {
    size_t shown = 0;
    for (size_t i = 0; i < report->layer_count; i++) {
        const qc_compared_layer *layer = &report->layers[i];
        if (!layer->is_marked || (shown++ >= ROWS_SHOWN && !all)) {
            continue;
        }
        fputs(shown == 1 ? "\n! " : "! ", stdout);
        show_text(stdout, layer->name);
        if (strcmp(layer->names[0], layer->names[1]) != 0) {
            fputs(" (", stdout);
            show_text(stdout, layer->names[strcmp(layer->name, layer->names[0]) == 0]);
            putchar(')');
        }
        fputs(": ", stdout);
        show_text(stdout, layer->mistake ? layer->explanation
                                         : "far beyond what its format explains, for no simple "
                                           "reason that quantcheck knows");
        if (!isnan(layer->error_without_mistake)) {
            printf("; without that, %s", percent_label(layer->error_without_mistake).text);
        }
        putchar('\n');
    }
    if (shown > ROWS_SHOWN && !all) {
        printf("  and %zu more, which --layers explains\n", shown - ROWS_SHOWN);
    }
}

static void show_number_left_out(size_t count, bool all) {
    if (count > ROWS_SHOWN && !all) {
        printf("  and %zu more, which --layers lists\n", count - ROWS_SHOWN);
    }
}

static void show_unmatched(const qc_comparison *report, int side, bool is_missing, bool all) {
    size_t count = 0;
    for (size_t i = 0; i < report->unmatched_count; i++) {
        const qc_unmatched_layer *layer = &report->unmatched[i];
        if (layer->side != side || layer->is_missing != is_missing) {
            continue;
        }
        if (count++ == 0) {
            printf("\nOnly in %s%s:\n", side_names[side],
                   is_missing ? "" : ", unless under a name that could not be matched");
        }
        if (all || count <= ROWS_SHOWN) {
            fputs("  ", stdout);
            show_text(stdout, layer->name);
            putchar('\n');
        }
    }
    show_number_left_out(count, all);
}

static void show_uncompared(const qc_comparison *report, bool all) {
    for (size_t i = 0; i < report->uncompared_count && (all || i < ROWS_SHOWN); i++) {
        fputs(i ? "  " : "\nNot compared:\n  ", stdout);
        show_text(stdout, report->uncompared[i].name);
        fputs(": ", stdout);
        show_text(stdout, report->uncompared[i].reason);
        putchar('\n');
    }
    show_number_left_out(report->uncompared_count, all);
}

static void show_summary(const qc_comparison *report) {
    size_t vectors = 0;
    size_t rescaled = 0;
    size_t reordered = 0;
    for (size_t i = 0; i < report->layer_count; i++) {
        const qc_compared_layer *layer = &report->layers[i];
        vectors += layer->is_vector;
        rescaled += layer->is_rescaled && !layer->is_vector;
        reordered += layer->is_reordered && !layer->is_vector;
    }
    putchar('\n');
    for (size_t i = 0; i < report->note_count; i++) {
        fputs("Note: ", stdout);
        show_text(stdout, report->notes[i]);
        puts(".");
    }
    if (reordered > 0) {
        printf("Allowed for llama.cpp's order of the rows of q and k in %zu layer%s.\n", reordered,
               plural(reordered));
    }
    if (rescaled > 0) {
        printf("Allowed for factors that a neighbour undoes in %zu layer%s.\n", rescaled,
               plural(rescaled));
    }
    size_t layers = report->layer_count - vectors;
    printf("Compared %zu layer%s, and %zu %s: ", layers, plural(layers), vectors,
           vectors == 1 ? "norm or bias" : "norms and biases");
    if (report->layer_count == 0) {
        fputs("nothing could be measured", stdout);
    } else if (report->marked > 0) {
        printf("%zu marked", report->marked);
    } else {
        fputs("none stands out", stdout);
    }
    if (report->unmatched_count + report->uncompared_count > 0) {
        printf("; %zu in only one, %zu not compared", report->unmatched_count,
               report->uncompared_count);
    }
    puts(report->errors ? "; the files have errors, which `quantcheck inspect` lists." : ".");
}

static void show_report(const qc_comparison *report, bool all) {
    show_table(report, all);
    show_marks(report, all);
    for (int side = 0; side < SIDES; side++) {
        show_unmatched(report, side, true, all);
        show_unmatched(report, side, false, all);
    }
    show_uncompared(report, all);
    show_summary(report);
}

static void show_json_flag(const char *key, bool value) {
    printf(", \"%s\": %s", key, value ? "true" : "false");
}

static void show_json_compared(size_t place, const qc_compared_layer *layer) {
    show_json_text(place ? ",\n{" : "\n{", "name", layer->name);
    show_json_real("relative_error", layer->relative_error);
    show_json_real("expected_error", layer->expected_error);
    show_json_flag("marked", layer->is_marked);
    show_json_text(", ", "name_in_a", layer->names[0]);
    show_json_text(", ", "name_in_b", layer->names[1]);
    show_json_text(", ", "format_in_a", layer->formats[0]);
    show_json_text(", ", "format_in_b", layer->formats[1]);
    show_json_flag("rescaled", layer->is_rescaled);
    show_json_flag("reordered", layer->is_reordered);
    if (layer->mistake) {
        show_json_text(", ", "mistake", layer->mistake);
        show_json_text(", ", "explanation", layer->explanation);
        show_json_real("error_without_mistake", layer->error_without_mistake);
    }
    putchar('}');
}

static void show_json_report(const qc_comparison *report, char *const *paths) {
    static const char *const only_in[SIDES] = {"only_in_a", "only_in_b"};
    show_json_text("{", "a", paths[0]);
    show_json_text(", ", "b", paths[1]);
    printf(", \"marked\": %zu, \"errors\": %zu,\n\"layers\": [", report->marked, report->errors);
    for (size_t i = 0, place = 0; i < report->layer_count; i++) {
        if (is_shown(&report->layers[i])) {
            show_json_compared(place++, &report->layers[i]);
        }
    }
    for (int side = 0; side < SIDES; side++) {
        printf("],\n\"%s\": [", only_in[side]);
        for (size_t i = 0, place = 0; i < report->unmatched_count; i++) {
            if (report->unmatched[i].side == side) {
                fputs(place++ ? ",\n" : "\n", stdout);
                show_json_string(report->unmatched[i].name);
            }
        }
    }
    fputs("],\n\"not_compared\": [", stdout);
    for (size_t i = 0; i < report->uncompared_count; i++) {
        show_json_text(i ? ",\n{" : "\n{", "name", report->uncompared[i].name);
        show_json_text(", ", "reason", report->uncompared[i].reason);
        putchar('}');
    }
    putchar(']');
    show_json_strings("notes", report->notes, report->note_count);
    puts("}");
}

static int exit_status_of(const qc_comparison *report) {
    bool is_at_fault = report->marked > 0 || report->errors > 0;
    for (size_t i = 0; i < report->unmatched_count; i++) {
        is_at_fault |= report->unmatched[i].is_missing;
    }
    if (is_at_fault) {
        return EXIT_FAULT;
    }
    return report->uncompared_count > 0 || report->layer_count == 0 ? EXIT_USAGE : 0;
}

int command_compare(int argc, char **argv) {
    qc_compare_options options = {0};
    bool all = false;
    for (int option = 0; (option = cli_next_option(argc, argv, long_options, help)) != -1;) {
        all |= option == 'l';
        if (option == 'K') {
            options.checkpoint_format = optarg;
        }
    }
    if (argc - optind != SIDES) {
        cli_usage("give two paths, each of a checkpoint's folder or file, not %d", argc - optind);
    }
    return_freed_layers();
    options.progress = cli_progress();
    qc_comparison *report = NULL;
    qc_error error;
    qc_status status =
        qc_checkpoint_compare(argv[optind], argv[optind + 1], &options, &report, &error);
    if (status != QC_OK) {
        return checkpoint_error(status, &error);
    }
    cli_progress_clear();
    if (cli_json()) {
        show_json_report(report, argv + optind);
    } else {
        show_report(report, all);
    }
    int exit_status = exit_status_of(report);
    qc_comparison_free(report);
    return exit_status;
}
