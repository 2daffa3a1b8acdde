#include "dispatch/usual.h"

int family_rarity(const char *family) {
    if (strcmp(family, "gptq") == 0) {
        return 0;
    }
    return strcmp(family, "dense") == 0 ? 2 : 1;
}

/* OrbitQuant serves diffusion models, whose activations overflow f16. */
qc_dtype family_serving_dtype(const char *family) {
    return strcmp(family, "orbit") == 0 ? QC_BF16 : QC_F16;
}
