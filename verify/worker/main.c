/* The process in which a plug-in runs. */
#include <quantcheck/verify.h>

int main(int argc, char **argv) {
    qc_error error;
    if (qc_verify_serve_plugin(argc > 1 ? argv[1] : "", &error) != QC_OK) {
        fprintf(stderr, "quantcheck worker: %s\n", error.message);
        return 2;
    }
    return 0;
}
