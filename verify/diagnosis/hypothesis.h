/* A hypothesis is a mistake that a kernel may have made, as a change to a model of its operation.
 * A new one is a row in one of the tables of hypotheses, and its id goes into docs/diagnosis.md.
 * None names a groupwise format, so a new format gets all those that suit its description. */
#ifndef VERIFY_DIAGNOSIS_HYPOTHESIS_H
#define VERIFY_DIAGNOSIS_HYPOTHESIS_H

#include "verify/diagnosis/view.h"

typedef struct call_model call_model;
typedef struct candidate candidate;
typedef struct stored_field stored_field;
typedef struct stored_value stored_value;
typedef struct term term;
typedef struct summing summing;
typedef struct epilogue epilogue;

/* What an operation is made of. A hypothesis needs some of these. */
enum {
    SUMS = 1 << 0,
    DECODES = 1 << 1,     /* it makes weights, to sum or to output */
    MOVES_CODES = 1 << 2, /* it reads codes, or packs them as they are */
    PACKS = 1 << 3,
    HAS_GROUPS = 1 << 4,
    HAS_ZEROS = 1 << 5,
    HAS_ZERO_FIELDS = 1 << 6, /* they are whole, and packed if the layer stores them */
    HAS_G_IDX = 1 << 7,
    HAS_FLAT_GROUPS = 1 << 8,
    HAS_SIGNED_CODES = 1 << 9, /* they are stored in two's complement */
    HAS_TABLE = 1 << 10,
    HAS_TWO_TABLES = 1 << 11,
    HAS_INTEGER_SUM = 1 << 12,
    HAS_DENSE_X = 1 << 13,
    HAS_BIAS = 1 << 14,
    HAS_EARLIER = 1 << 15,
    HAS_STRIDE = 1 << 16,
    OUTPUTS_WEIGHTS = 1 << 17,
    FITS_GROUPS = 1 << 18, /* a quantizer with a scale for each group */
    ROTATES = 1 << 19,
    NORMALIZES = 1 << 20,
    HAS_BOUNDARIES = 1 << 21,
    SORTS = 1 << 22,
    HAS_FLOAT_ZEROS = 1 << 23,  /* each step towards a weight is then rounded */
    HAS_OFFSET_CODES = 1 << 24, /* signed values are stored plus 2^(bits-1) */
    /* It decodes a layer with no zero points, whose scales and minima may be of any kind. */
    HAS_PLANES = 1 << 25,
    HAS_SPLIT_CODES = 1 << 26, /* the high bits of every code lie apart from the low ones */
    FITS_BLOCKS = 1 << 27,     /* a quantizer that a block_recipe describes */
    HAS_X_SCALES = 1 << 28,    /* it multiplies the codes of a quantized x */
    QUANTIZES_X = 1 << 29      /* and finds those itself */
};

typedef enum progression {
    EACH,         /* from `from` to `to` */
    DOUBLING,     /* the same, by powers of two */
    EACH_K,       /* 0 to K - 1 */
    EACH_SLIP,    /* the ways that an index goes wrong */
    EACH_VARIANT, /* of the format */
    EACH_CODE,    /* of the call's width */
    EACH_LEVEL,   /* those, and a few beyond */
    EACH_TABLE,   /* that any format has */
    EACH_ROLE_SET /* of those that the layer stores */
} progression;

/* The values of a hypothesis's parameter. Left zeroed, it has the one value 0. */
typedef struct choices {
    progression progression;
    int32_t from, to;
    const char *const *names; /* NULL, or a phrase for each value from 0 on */
} choices;

#define NAMED(list)                                                                                \
    { EACH, 0, (int32_t)(sizeof(list) / sizeof((list)[0])) - 1, list }

/* A parameter that is false or true. */
#define EITHER                                                                                     \
    { EACH, false, true }

typedef struct hypothesis {
    const char *id;
    /* $1 and $2 stand for the parameters, and $C and $Z for the tensors of packed codes and zero
     * points. A parameter's name may end in $O, for "zero point" or "minimum". */
    const char *sentence;
    uint32_t needs;
    choices first, second;
    /* It is not tried on an operation with all of these, for which others say it better. */
    uint32_t unless;
    /* It says the same as a plainer hypothesis wherever both match, and then gives way. */
    bool general;
    /* Its parameters name places, so it speaks of one shape only. */
    bool local;
    /* It is about a whole tensor's layout, and in a few outputs would fit by chance. */
    bool needs_whole_output;
    /* It gives a term the x of another place, so a term whose own x is 0 may count. */
    bool moves_x;
    /* It says which outputs are NaN, so those count as evidence for it. */
    bool explains_nan;

    /* The mistake. The model of products calls the functions, and the others read the number. */
    void (*summing)(const call_model *s, const candidate *tried, summing *how);
    void (*term)(const call_model *s, const candidate *tried, term *t);
    void (*epilogue)(const call_model *s, const candidate *tried, epilogue *e);
    int mistake;
    /* The field that a kernel reads or writes in place of this one. `term` calls it. */
    int32_t (*field)(const call_model *s, const candidate *tried, const stored_field *right);
    /* Likewise the scale or the minimum that it takes. */
    double (*value)(const call_model *s, const candidate *tried, const stored_value *right);
    /* NULL, or a function that adds to the sentence. */
    void (*explain)(const call_model *s, const candidate *tried, message *text);
} hypothesis;

typedef struct hypothesis_table {
    uint32_t covers;        /* an operation with any of these */
    const hypothesis *rows; /* ends at a NULL id */
    /* The value that a kernel with the candidate's mistake gives, in the output's view. */
    double (*predict)(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                      int64_t column);
} hypothesis_table;

/* Choices that every correct product is free to make. */
enum {
    STYLE_UNROUNDED = 1 << 0, /* weights and the epilogue's steps */
    STYLE_LATE_BIAS = 1 << 1, /* added after the rounding to the output's type */
    STYLE_COUNT = 1 << 2,
    /* A quantizer of x whose scale is right need not clamp. Its weights are exact either way. */
    STYLE_UNCLAMPED = STYLE_UNROUNDED
};

struct candidate {
    const hypothesis_table *table;
    const hypothesis *hypothesis;
    int32_t first, second; /* a value for each of the hypothesis's parameters */
    uint32_t style;
    uint64_t serial; /* different for each candidate, and never 0 */
};

/* Ends in NULL. */
extern const hypothesis_table *const hypothesis_tables[];

/* The id of the hypothesis that no product was computed. It explains nothing, but any other that
 * matches no better than it is unfounded. */
#define NOTHING_SUMMED "nothing-summed"

#endif
