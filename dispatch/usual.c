#include "dispatch/usual.h"

#include "formats/format.h"

int family_rarity(const char *family) {
    if (strcmp(family, "gptq") == 0) {
        return 0;
    }
    return strcmp(family, "dense") == 0 ? 2 : 1;
}

qc_dtype family_serving_dtype(const char *family) {
    const weight_format *format = format_find(family);
    return format ? format->serving_dtype : QC_NONE;
}
