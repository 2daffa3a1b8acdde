/* Naming modules in a config. transformers changes how some names begin as it loads a model, so a
 * config is safest if it goes by how they end. */
#ifndef CHECKPOINT_FORMATS_MODULE_NAMES_H
#define CHECKPOINT_FORMATS_MODULE_NAMES_H

#include "checkpoint/output.h"

#define ANY_NUMBER "\x01" /* stands for \d+ in a name's skeleton */

/* `prefix`, and then a regular expression for the whole of a name or of a skeleton. */
const char *pattern_for_name(pool *memory, const char *prefix, const char *name);

/* The modules under `scope` that are written with a weight of wide floats and two or more axes. */
name_list dense_modules(output *to, const char *scope);

/* The dense linear layers that are written; sorted. */
name_list dense_layers(output *to);
/* The same and the output head, which is in no file if it is tied. */
name_list dense_layers_and_head(output *to);

/* Names that can be searched by how they end. */
typedef struct name_endings {
    name_list reversed; /* and sorted */
} name_endings;

name_endings endings_of(pool *memory, name_list names);
bool ends_any(const char *ending, name_endings names);
/* The layer's name within its block, unless one of `others` ends the same way. Then it takes as
 * many more components as it needs, as in layers.3.mlp.fc, or at worst the whole name. */
const char *own_ending(const char *layer, name_endings others);

#endif
