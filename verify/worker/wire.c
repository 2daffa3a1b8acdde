#include "verify/worker/wire.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

enum {
    WAIT_MILLISECONDS = 100
};

static bool wait_for(wire *w, short event) {
    struct pollfd watched = {.fd = w->descriptor, .events = event};
    while (poll(&watched, 1, w->keep_waiting ? WAIT_MILLISECONDS : -1) <= 0) {
        if (w->keep_waiting && !w->keep_waiting(w->context)) {
            return false;
        }
    }
    return true;
}

/* One of `from` and `to` is NULL. */
static bool transfer(wire *w, const char *from, char *to, size_t bytes) {
    for (size_t done = 0; done < bytes && !w->failed;) {
        ssize_t count =
            from ? send(w->descriptor, from + done, bytes - done, MSG_NOSIGNAL | MSG_DONTWAIT)
                 : recv(w->descriptor, to + done, bytes - done, MSG_DONTWAIT);
        if (count > 0) {
            done += (size_t)count;
        } else {
            bool is_early = count < 0 && (errno == EAGAIN || errno == EINTR);
            w->failed = !is_early || !wait_for(w, from ? POLLOUT : POLLIN);
        }
    }
    return !w->failed;
}

bool wire_send(wire *w, const void *data, size_t bytes) {
    return transfer(w, data, NULL, bytes);
}

bool wire_receive(wire *w, void *data, size_t bytes) {
    return transfer(w, NULL, data, bytes);
}

bool wire_send_tag(wire *w, wire_tag tag) {
    uint32_t word = tag;
    return wire_send(w, &word, sizeof word);
}

uint32_t wire_receive_tag(wire *w) {
    uint32_t word = 0;
    return wire_receive(w, &word, sizeof word) ? word : 0;
}

void wire_copy(char *array, size_t size, const char *text) {
    snprintf(array, size, "%s", text ? text : "");
}

bool wire_send_call(wire *w, const qc_call *call, bool with_data) {
    wire_call sent = {.call = *call};
    WIRE_COPY(sent.format, call->format);
    WIRE_COPY(sent.op, call->op);
    for (int i = 0; i < QC_MAX_PARAMS && call->params[i].name; i++) {
        WIRE_COPY(sent.params[i][0], call->params[i].name);
        WIRE_COPY(sent.params[i][1], call->params[i].text);
    }
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        WIRE_COPY(sent.inputs[i], call->inputs[i].name);
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        WIRE_COPY(sent.outputs[i], call->outputs[i].name);
    }
    wire_send(w, &sent, sizeof sent);
    for (int i = 0; with_data && i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        wire_send(w, call->inputs[i].tensor.data, qc_tensor_bytes(&call->inputs[i].tensor));
    }
    return !w->failed;
}

static const char *unless_empty(const char *text) {
    return *text ? text : NULL;
}

wire_kernel wire_kernel_of(const qc_kernel *kernel) {
    wire_kernel row = {.contract = kernel->contract, .has_supports = kernel->supports != NULL};
    WIRE_COPY(row.format, kernel->format);
    WIRE_COPY(row.op, kernel->op);
    FOR_EACH_FACT(fact) {
        if (fact->type == MEMBER_WORD) {
            WIRE_COPY(row.words[fact - contract_facts], fact_word(fact, &kernel->contract));
        }
    }
    return row;
}

qc_kernel wire_kernel_read(const wire_kernel *row) {
    qc_kernel kernel = {row->format, row->op, row->contract};
    FOR_EACH_FACT(fact) {
        if (fact->type == MEMBER_WORD) {
            fact_set_word(fact, &kernel.contract, unless_empty(row->words[fact - contract_facts]));
        }
    }
    return kernel;
}

static void point_at_own_strings(wire_call *received) {
    qc_call *call = &received->call;
    call->format = received->format;
    call->op = received->op;
    call->device = NULL;
    for (int i = 0; i < QC_MAX_PARAMS; i++) {
        call->params[i].name = unless_empty(received->params[i][0]);
        call->params[i].text = received->params[i][1];
    }
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        call->inputs[i].name = unless_empty(received->inputs[i]);
        call->inputs[i].tensor.data = NULL;
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        call->outputs[i].name = unless_empty(received->outputs[i]);
        call->outputs[i].tensor.data = NULL;
    }
}

bool wire_receive_call(wire *w, wire_call *received, bool with_data) {
    *received = (wire_call){0};
    wire_receive(w, received, sizeof *received);
    point_at_own_strings(received);
    qc_argument *inputs = received->call.inputs;
    for (int i = 0; with_data && !w->failed && i < QC_MAX_INPUTS && inputs[i].name; i++) {
        qc_tensor *tensor = &inputs[i].tensor;
        if (tensor->dtype != QC_NONE) {
            w->failed = qc_tensor_allocate(tensor, NULL) != QC_OK;
            wire_receive(w, tensor->data, qc_tensor_bytes(tensor));
        }
    }
    return !w->failed;
}

void wire_call_free(wire_call *received) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        qc_tensor_free(&received->call.inputs[i].tensor);
    }
}
