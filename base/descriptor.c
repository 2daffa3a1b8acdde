#include "base/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

int above_standard_streams(int descriptor) {
    if (descriptor < 0 || descriptor > STDERR_FILENO) {
        return descriptor;
    }
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(descriptor);
    return moved;
}

/* A stream is there to be inherited, whereas we, Python and most libraries open files
 * close-on-exec. */
bool is_standard_output(int descriptor) {
    return fcntl(descriptor, F_GETFD) == 0 && (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY;
}
