/* What quantize and dequantize share: the destination, and the report. */
#ifndef CLI_CONVERSION_H
#define CLI_CONVERSION_H

#include "cli/checkpoints.h"

#define DESTINATION_OPTIONS                                                                        \
    {"force", no_argument, NULL, 'F'}, {                                                           \
        "shard-size", required_argument, NULL, 'S'                                                 \
    }
#define DESTINATION_HELP                                                                           \
    "  --force              replace an earlier output in OUT, if nothing in it has changed\n"      \
    "  --shard-size MB      the most in one weights file (5000)\n"

void take_destination_option(int option, qc_destination *destination);
/* Takes IN and OUT from what is left of the arguments, readies the process, and returns IN. */
const char *begin_conversion(int argc, char **argv, qc_destination *destination);

/* Reports a finished or failed conversion, frees the report, and returns the exit status. */
int finish_conversion(qc_status status, const qc_error *error, qc_conversion *report,
                      const char *path, bool quantized);

#endif
