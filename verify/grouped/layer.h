/* sym4, GPTQ and DASH-Q as the one thing that they are: (code - zero) * scale, by groups. */
#ifndef VERIFY_GROUPED_LAYER_H
#define VERIFY_GROUPED_LAYER_H

#include "verify/oracle.h"

typedef struct grouped_format grouped_format;

/* It owns its arrays. sym4's codes are moved up by 8, which is then its zero point. */
typedef struct grouped_layer {
    const grouped_format *format;
    int64_t n, k;
    int32_t bits;
    int64_t group_size;
    int64_t row_groups;  /* G; 0 if groups run across rows, as DASH-Q's may */
    int64_t group_count; /* in the whole layer */
    qc_dtype dtype;      /* of x */
    qc_dtype scale_dtype;
    uint8_t *codes;    /* [n, k] */
    float *zeros;      /* [group_count], by grouped_index: [n, G], unlike GPTQ's tensors */
    float *scales;     /* the same */
    bool sequential;   /* a promise, for speed, that group_of[k] is k / group_size */
    int32_t *group_of; /* [k], each below G; unused if groups run across rows */
    float *bias;       /* [n], or NULL */
} grouped_layer;

static inline int64_t grouped_index(const grouped_layer *layer, int64_t n, int64_t k) {
    return layer->row_groups ? n * layer->row_groups + layer->group_of[k]
                             : (n * layer->k + k) / layer->group_size;
}

/* The end of the run of weights, from k on in row n, that share a group. */
static inline int64_t grouped_run_end(const grouped_layer *layer, int64_t n, int64_t k) {
    if (!layer->row_groups || layer->sequential) {
        int64_t first = layer->row_groups ? 0 : n * layer->k;
        int64_t end = k + layer->group_size - (first + k) % layer->group_size;
        return end < layer->k ? end : layer->k;
    }
    int64_t end = k + 1;
    while (end < layer->k && layer->group_of[end] == layer->group_of[k]) {
        end++;
    }
    return end;
}

/* In each, `call` is a planned product of one of the three formats. A layer is fit for
 * grouped_layer_free even on failure. */

/* Allocates a zeroed layer of the call's shape, with sequential groups. */
qc_status grouped_layer_create(const qc_call *call, grouped_layer *layer, qc_error *error);
/* Allocates it, and unpacks the call's weights. */
qc_status grouped_layer_read(const qc_call *call, grouped_layer *layer, qc_error *error);
/* Packs it into the memory of the call's inputs. QC_ERROR_VALUE if the zero rule refuses. */
qc_status grouped_layer_write(const grouped_layer *layer, const qc_call *call, qc_error *error);
void grouped_layer_free(grouped_layer *layer);

/* Row n of W, rounded as the format says. It is a product's `row`, on a grouped_layer. */
void grouped_layer_row(const void *context, int64_t n, float *weights, float *parts);

/* Rows of x, [m, k], times the layer. */
static inline product grouped_product(const grouped_layer *layer, const float *x, int64_t m) {
    return (product){m, layer->n, layer->k, x, layer->bias, NULL, grouped_layer_row, layer};
}

#endif
