/* What is most used in practice, for callers that must choose a default. */
#ifndef DISPATCH_USUAL_H
#define DISPATCH_USUAL_H

#include <quantcheck/ops.h>

/* 0 for the most used family of formats, and higher for the others. */
int family_rarity(const char *family);

/* The 16-bit type in which the family's models are served on a GPU. */
qc_dtype family_serving_dtype(const char *family);

#endif
