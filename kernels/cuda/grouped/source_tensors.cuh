// Finds a layer's tensors in a call, and copies them for a layer that is not tiled.
#ifndef KERNELS_CUDA_GROUPED_SOURCE_TENSORS_CUH
#define KERNELS_CUDA_GROUPED_SOURCE_TENSORS_CUH

#include "kernels/cuda/grouped/source.cuh"

constexpr size_t COPY_ALIGNMENT = 16;

struct Names {
    const char *family;
    Format format;
    const char *codes, *scales, *zeros;
};

constexpr Names NAMES[] = {{"sym4", Format::SYM4, "q_weight", "scales", ""},
                           {"gptq", Format::GPTQ, "qweight", "scales", "qzeros"},
                           {"dashq", Format::DASHQ, "W_q_packed", "scale", "zero"}};

inline const Names &names_of(const qc_call *call) {
    const Names *names = NAMES;
    while (strcmp(names->family, call->format) != 0) {
        names++;
    }
    return *names;
}

using Member = const void *Source::*;

struct Part {
    const char *name;
    Member data;
};

struct Parts {
    Part list[5];
};

inline Parts parts_of(const qc_call *call) {
    const Names &names = names_of(call);
    return {{{names.codes, &Source::codes},
             {names.scales, &Source::scales},
             {names.zeros, &Source::zeros},
             {"g_idx", &Source::g_idx},
             {"bias", &Source::bias}}};
}

inline size_t tensor_bytes(const qc_tensor *tensor) {
    return element_count(tensor) * element_bytes(tensor->dtype);
}

// Points into the call's tensors.
inline Source source_of(const qc_call *call) {
    const Names &names = names_of(call);
    Source source = {names.format, ZeroRule(call),   call->bits, call->n,
                     call->k,      call->group_size, call->dtype};
    source.scale_dtype = qc_input(call, names.scales)->dtype;
    source.zero_dtype = qc_input(call, names.zeros)->dtype;
    source.bias_dtype = qc_input(call, "bias")->dtype;
    source.groups = element_count(qc_input(call, names.scales));
    for (const Part &part : parts_of(call).list) {
        source.*part.data = input_data(call, part.name);
    }
    return source;
}

inline size_t source_bytes(const qc_call *call) {
    size_t bytes = 0;
    for (const Part &part : parts_of(call).list) {
        bytes += round_up(tensor_bytes(qc_input(call, part.name)), COPY_ALIGNMENT);
    }
    return bytes;
}

// Copies the tensors into source_bytes of `memory`, and makes `source` point at the copies.
inline qc_status keep_source(const qc_call *call, uint8_t *memory, Source *source,
                             qc_error *error) {
    for (const Part &part : parts_of(call).list) {
        const size_t bytes = tensor_bytes(qc_input(call, part.name));
        if (bytes > 0) {
            TRY(call->device->copy(call->device, memory, source->*part.data, bytes, call->stream,
                                   error));
            source->*part.data = memory;
            memory += round_up(bytes, COPY_ALIGNMENT);
        }
    }
    return QC_OK;
}

#endif
