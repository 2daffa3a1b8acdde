/* What the checker and its worker say to each other. Both run the same library, which the
 * greeting confirms, so structs travel as they are, with their strings beside them. */
#ifndef VERIFY_WORKER_WIRE_H
#define VERIFY_WORKER_WIRE_H

#include "dispatch/facts.h"
#include "verify/region.h"

enum {
    WORKER_DESCRIPTOR = 3,
    WIRE_VERSION = 3,
    WIRE_TEXT = 64
};

/* Each is followed by what its comment lists. */
typedef enum wire_tag {
    TAG_GREETING = 0x71630001, /* wire_greeting, and a wire_kernel for each row */
    TAG_TAKES,                 /* wire_request, and a wire_call without data */
    TAG_RUN,                   /* wire_request, a wire_call with data, and the earlier one if any */
    TAG_ANSWER,                /* a byte: whether the kernel takes it */
    TAG_REGIONS,               /* a count as int32_t, and the regions */
    TAG_FAULT,                 /* the address of a bad access, as uintptr_t */
    TAG_OUTCOME,               /* wire_outcome, and each output that has data */
    TAG_RETURNED,              /* nothing: one of the trial's calls is over */
    TAG_TIME                   /* wire_request, and then what timing/remote.c says */
} wire_tag;

typedef struct wire_greeting {
    uint32_t version;
    uint32_t request_bytes; /* tells builds apart whose structs differ */
    qc_status status;
    qc_error error;
    char name[2 * WIRE_TEXT], device[WIRE_TEXT], model[2 * WIRE_TEXT];
    uint8_t has_streams;
    uint32_t kernel_count;
} wire_greeting;

typedef struct wire_kernel {
    char format[WIRE_TEXT], op[WIRE_TEXT];
    char words[CONTRACT_FACT_COUNT][WIRE_TEXT]; /* of each fact that is a word */
    qc_contract contract;
    uint8_t has_supports;
} wire_kernel;

typedef struct wire_request {
    uint64_t row;
    int32_t threads;
    trial trial; /* of its pointers, only whether `earlier` is NULL counts */
} wire_request;

typedef struct wire_call {
    qc_call call;
    char format[WIRE_TEXT], op[WIRE_TEXT];
    char params[QC_MAX_PARAMS][2][WIRE_TEXT]; /* name and text */
    char inputs[QC_MAX_INPUTS][WIRE_TEXT];
    char outputs[QC_MAX_OUTPUTS][WIRE_TEXT];
} wire_call;

typedef struct wire_outcome {
    qc_status status;
    qc_error error;
    outcome outcome; /* of its pointers, only whether each is NULL counts */
} wire_outcome;

enum {
    WIRE_REQUEST_BYTES = sizeof(wire_request) + sizeof(wire_call) + sizeof(wire_outcome)
};

/* One end of the connection. After a failure, every transfer fails. */
typedef struct wire {
    int descriptor;
    bool failed;
    /* NULL to block. Otherwise asked, some ten times a second, whether to go on waiting. */
    bool (*keep_waiting)(void *context);
    void *context;
} wire;

bool wire_send(wire *w, const void *data, size_t bytes);
bool wire_receive(wire *w, void *data, size_t bytes);
bool wire_send_tag(wire *w, wire_tag tag);
/* 0 on failure. */
uint32_t wire_receive_tag(wire *w);

bool wire_send_call(wire *w, const qc_call *call, bool with_data);
/* `received->call` points into `received`, and is fit for wire_call_free even on failure. */
bool wire_receive_call(wire *w, wire_call *received, bool with_data);
void wire_call_free(wire_call *received);

wire_kernel wire_kernel_of(const qc_kernel *kernel);
/* It points into `row`, and has no functions. */
qc_kernel wire_kernel_read(const wire_kernel *row);

/* Copies text, which may be NULL, into an array. */
#define WIRE_COPY(array, text) wire_copy(array, sizeof(array), text)
void wire_copy(char *array, size_t size, const char *text);

#endif
