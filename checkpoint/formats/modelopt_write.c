#include "checkpoint/formats/modelopt.h"
#include "checkpoint/formats/module_names.h"
#include "formats/nvfp4.h"

/* We keep no scales of activations, which the algorithm NVFP4 would need. */
static const char *algorithm_of(const qc_stored_layer *layer) {
    return strcmp(layer->format, "fp8") == 0 ? "FP8" : "W4A16_NVFP4";
}

static void print_listed_modules(FILE *stream, const output *to) {
    const char *separator = "";
    fputs("\"quantized_layers\": {", stream);
    for (size_t i = 0; i < to->layers.count; i++) {
        const qc_stored_layer *layer = &to->layers.items[i];
        if (!is_dense(layer)) {
            fprintf(stream, "%s\n      ", separator);
            print_json_string(stream, layer->name);
            fprintf(stream, ": {\"quant_algo\": \"%s\"}", algorithm_of(layer));
            separator = ",";
        }
    }
    fputs("\n    },\n    ", stream);
}

void modelopt_print_config(FILE *stream, output *to) {
    const char *algorithm = algorithm_of(first_quantized_layer(to));
    bool is_mixed = false;
    for (size_t i = 0; i < to->layers.count; i++) {
        const qc_stored_layer *layer = &to->layers.items[i];
        is_mixed |= !is_dense(layer) && strcmp(algorithm_of(layer), algorithm) != 0;
    }
    fprintf(stream,
            "{\n    \"quant_method\": \"" MODELOPT "\",\n    \"quant_algo\": \"%s\",\n"
            "    \"group_size\": %d,\n    ",
            is_mixed ? MIXED_PRECISION : algorithm, NVFP4_GROUP_SIZE);
    if (is_mixed) {
        print_listed_modules(stream, to);
    }
    fputs("\"ignore\": ", stream);
    print_json_strings(stream, dense_layers_and_head(to), 4);
    fputs("\n  }", stream);
}
