/* A whole layer, unpacked: plain arrays that look the same in every format. */
#ifndef FORMATS_PLANES_H
#define FORMATS_PLANES_H

#include "formats/format.h"

/* It owns its arrays, and is fit for planes_free even after a failure. */
typedef struct planes {
    const weight_format *format;
    layer_layout layout;
    uint8_t *codes; /* [N, K], unsigned */
    /* Row-major, as large as the layout's fields say. Zero points and scales are always there; the
     * other roles are NULL unless the format stores them. */
    float *values[ROLE_COUNT];
    int32_t *group_of; /* [K]; it is k / group_size unless the layer has a group index */
} planes;

/* Codes of 0, the constants where the layout has them and 0 elsewhere, and groups in order. */
qc_status planes_create(const packed_layer *layer, planes *p, qc_error *error);
/* Creates them and unpacks the layer, whose group index must be in range. */
qc_status planes_read(const packed_layer *layer, planes *p, qc_error *error);
/* Packs them into the layer's tensors. Bits that hold nothing are set to `spare_bits`, which
 * readers have to ignore. QC_ERROR_VALUE if a field cannot hold its value. */
qc_status planes_write(const planes *p, const packed_layer *layer, bool spare_bits,
                       qc_error *error);
void planes_free(planes *p);

/* The index, in the role's array, of the value that belongs to W[n, k]. */
static inline int64_t planes_index(const planes *p, plane_role role, int64_t n, int64_t k) {
    const int32_t *group_index = p->layout.dims.has_group_index ? p->group_of : NULL;
    plane_position position = position_in_plane(&p->layout, role, group_index, n, k);
    return position.row * p->layout.fields[role].columns + position.column;
}

/* The end of the run of weights, from k on in row n, that differ only in their codes. */
int64_t planes_run_end(const planes *p, int64_t n, int64_t k);

/* Row n of W, rounded as the format says. */
void planes_weight_row(const planes *p, int64_t n, float *weights);

#endif
