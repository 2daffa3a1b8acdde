/* Every format. A name in these lists stands for NAME_format, its description; NAME_operations, its
 * reference; NAME_checkpoint, its names on disk; and, if it is groupwise, NAME_locate. */
#ifndef FORMATS_LIST_H
#define FORMATS_LIST_H

#include "formats/awq.h"
#include "formats/dashq.h"
#include "formats/gptq.h"
#include "formats/int.h"
#include "formats/sym4.h"

#define FOR_EACH_GROUPWISE_FORMAT(X) X(sym4) X(gptq) X(dashq) X(int) X(awq)

#define FOR_EACH_QUANTIZED_FORMAT(X) FOR_EACH_GROUPWISE_FORMAT(X) X(orbit)
#define FOR_EACH_FORMAT(X) FOR_EACH_QUANTIZED_FORMAT(X) X(dense)

#define NUMBER_FORMAT(name) FORMAT_NUMBER_##name,
enum {
    FOR_EACH_FORMAT(NUMBER_FORMAT) FORMAT_COUNT
};

#endif
