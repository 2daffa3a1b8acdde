/* The mistakes that only a kernel of experts can make. Each changes what a row of y is made of. */
#ifndef VERIFY_DIAGNOSIS_ROUTING_MISTAKES_H
#define VERIFY_DIAGNOSIS_ROUTING_MISTAKES_H

#include "verify/diagnosis/diagnosis_run.h"
#include "verify/experts/experts.h"

/* One expert's part in a row of y. */
typedef struct slot_use {
    int64_t expert;
    int64_t position;         /* among that expert's rows */
    int64_t x_row, scale_row; /* whose values, and whose scales if the kernel quantizes x */
    double weight, bias_weight;
    /* The call's inputs in this set, as QC_BIT of their index, are those of `other_expert`. */
    uint32_t other_inputs;
    int64_t other_expert;
} slot_use;

/* A slot with NO_EXPERT adds nothing. */
typedef struct row_use {
    int64_t row;
    int32_t count;
    slot_use slots[MOST_SLOTS];
} row_use;

/* A call with its routing. */
typedef struct routed_call {
    const qc_call *call;
    const routing *routes;
    const routing *earlier; /* of the scenario's earlier call; NULL if there is none */
    bool quantizes_x;
} routed_call;

typedef struct routing_guess routing_guess;

typedef struct routing_mistake {
    const char *id;
    /* How many values each of its two parameters has; 0 stands for 1. */
    int32_t firsts, seconds;
    /* Edits the right use of a row. False if the call cannot have this mistake. */
    bool (*apply)(const routed_call *s, const routing_guess *guess, row_use *use);
    void (*explain)(const routed_call *s, const routing_guess *guess, message *text);
} routing_mistake;

struct routing_guess {
    const routing_mistake *mistake;
    int32_t first, second;
};

/* Ends at a NULL id. Of two that share an id, or two values of a parameter, the plainer is first.
 */
extern const routing_mistake routing_mistakes[];

#endif
