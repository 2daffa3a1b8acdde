/* The specimens that run on the CPU. */
#include "tests/specimens/specimen.h"

extern const specimen faulty_decoding[], faulty_arithmetic[], faulty_tiling[], faulty_state[],
    faulty_codecs[], faulty_w4a4[], faulty_reported[], faulty_dispatch[], faulty_shortcuts[],
    faulty_confined[], faulty_partial[], faulty_unseen[], faulty_int[], faulty_awq[];
extern const specimen sound_products[], sound_codecs[], sound_w4a4[], sound_int[], sound_awq[];
extern const specimen faulty_experts[], sound_experts[];

const char specimen_device[] = "cpu";
const specimen *const faulty_specimens[] = {
    faulty_decoding,  faulty_arithmetic, faulty_tiling,   faulty_state,
    faulty_codecs,    faulty_w4a4,       faulty_reported, faulty_dispatch,
    faulty_shortcuts, faulty_confined,   faulty_partial,  faulty_unseen,
    faulty_int,       faulty_awq,        faulty_experts,  NULL,
};
const specimen *const sound_specimens[] = {sound_products, sound_codecs,  sound_w4a4, sound_int,
                                           sound_awq,      sound_experts, NULL};

const qc_backend *qc_plugin(void) {
    return chosen_specimen();
}
