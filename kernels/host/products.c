#include "kernels/host/products.h"

#include "base/status.h"
#include "kernels/host/derived.h"

qc_status host_add_products(host_table *table, const weight_format *format, const host_op *product,
                            bool partial, qc_error *error) {
    if (!format_is_groupwise(format)) {
        return QC_OK;
    }
    host_op ops[MAX_PRODUCTS + 2];
    int count = 0;
    for (int i = 0; i < MAX_PRODUCTS && format->products[i].op; i++) {
        if (!format->products[i].declare_scratch) {
            ops[count] = *product;
            ops[count++].op = format->products[i].op;
        }
    }
    ops[count++] = host_quantized_product(product);
    ops[count++] = host_experts_product(product);
    for (int i = 0; i < count; i++) {
        ops[i].format = format->name;
        ops[i].partial = partial;
        TRY(host_table_add(table, ops[i], error));
    }
    return QC_OK;
}
