/* A planned call of `gemm_experts`, taken apart. Nothing here reads a tensor's data, so the call
 * may be on any device. */
#ifndef FORMATS_EXPERTS_H
#define FORMATS_EXPERTS_H

#include "formats/format.h"

QC_BEGIN_DECLS

#define EXPERTS_OP "gemm_experts"

typedef enum routing_kind {
    ROUTING_COUNTS, /* each expert's rows follow those of the one before */
    ROUTING_MASKED, /* each expert has room for the same number of rows */
    ROUTING_TOP_K,  /* each row names its experts */
    ROUTING_KINDS
} routing_kind;

enum {
    NO_EXPERT = -1
};

/* The words of the parameter and the fact `experts`. It ends with NULL. */
extern const char *const routing_names[ROUTING_KINDS + 1];

/* NULL stands for the default. ROUTING_KINDS if there is no such routing. */
routing_kind routing_named(const char *name);
routing_kind routing_of(const qc_call *call);
/* The k of top-k routing. Any other call has one slot for each row. */
int64_t slots_per_row(const qc_call *call);

/* Where the experts' rows lie in x and y, which count as matrices of the call's m rows. */
typedef struct row_layout {
    int64_t alignment;
    int64_t capacity; /* the rows of each expert if the routing is masked; otherwise 0 */
} row_layout;

row_layout row_layout_of(const qc_call *call);

/* The first row of the next expert, after one that has `count` rows from `first` on. Expert 0
 * starts at row 0. */
FORMAT_FUNCTION int64_t next_first_row(row_layout layout, int64_t first, int64_t count) {
    if (layout.capacity) {
        return first + layout.capacity;
    }
    return (first + count + layout.alignment - 1) / layout.alignment * layout.alignment;
}

/* Whether an input has the leading axis of experts. */
bool input_is_stacked(const char *name);

/* One expert's part of a contiguous tensor that has that axis. NULL data stays NULL. */
qc_tensor expert_part(const qc_tensor *stacked, int64_t expert);

/* The format's ordinary product, planned, on one expert's weights and on `count` rows of x and y
 * from `first` on. The placement is the call's. An expert's tensors are only as aligned as their
 * sizes make them. With top-k, replace x and y with the rows that were gathered. */
qc_call expert_call(const qc_call *call, int64_t expert, int64_t first, int64_t count);

QC_END_DECLS
#endif
