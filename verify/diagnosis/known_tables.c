/* The tables of levels that the formats have. A kernel may have been given the wrong one. */
#include "formats/list.h"
#include "verify/diagnosis/product.h"

#include <pthread.h>

static known_table tables[FORMAT_COUNT * MAX_FORMAT_VARIANTS];
static int32_t table_count;

static bool is_known(const float *levels) {
    for (int32_t i = 0; i < table_count; i++) {
        int code = 0;
        while (code < TABLE_LEVELS && tables[i].levels[code] == levels[code]) {
            code++;
        }
        if (code == TABLE_LEVELS) {
            return true;
        }
    }
    return false;
}

static void add_tables_of(const weight_format *format) {
    layer_dims dims = format_sample_layer(format).layout.dims;
    for (dims.variant = 0; dims.variant < MAX_FORMAT_VARIANTS; dims.variant++) {
        const char *variant = format->variants[dims.variant].name;
        packed_layer layer;
        if ((dims.variant == 0 || variant) &&
            format_lay_out(format, &dims, &layer, NULL) == QC_OK &&
            layer.layout.levels == LEVELS_TABLE && !is_known(layer.layout.table)) {
            known_table *added = &tables[table_count++];
            memcpy(added->levels, layer.layout.table, sizeof added->levels);
            if (variant) {
                snprintf(added->name, sizeof added->name, "%s with %s = %s", format->name,
                         format_param_name(format, DIM_VARIANT), variant);
            } else {
                snprintf(added->name, sizeof added->name, "%s", format->name);
            }
        }
    }
}

static void find_tables(void) {
    for (size_t i = 0; format_at(i); i++) {
        if (format_is_groupwise(format_at(i))) {
            add_tables_of(format_at(i));
        }
    }
}

int32_t known_table_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_tables);
    return table_count;
}

const known_table *known_table_at(int32_t index) {
    return index < known_table_count() ? &tables[index] : NULL;
}
