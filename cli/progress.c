/* The progress line, and cancellation by a signal. */
#include "cli/cli.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum {
    FIRST_DRAW_MS = 300,
    REDRAW_MS = 100,
    USUAL_COLUMNS = 80,
    PERCENT_COLUMNS = 6
};

static volatile sig_atomic_t received_signal;
static int64_t next_draw_ms;
static bool drawn;

static void note_signal(int number) {
    received_signal = number;
}

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void draw(int64_t done, int64_t total, const char *what) {
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    size_t room =
        (window.ws_col > PERCENT_COLUMNS ? window.ws_col : USUAL_COLUMNS) - PERCENT_COLUMNS;
    char label[256];
    qc_escape(what ? what : "", label, room < sizeof label ? room : sizeof label);
    fprintf(stderr, "\r%3.0f%% %s\033[K", total > 0 ? 100.0 * (double)done / (double)total : 0.0,
            label);
    drawn = true;
}

static bool report(void *context, int64_t done, int64_t total, const char *what) {
    (void)context;
    if (now_ms() >= next_draw_ms) {
        next_draw_ms = now_ms() + REDRAW_MS;
        if (isatty(STDERR_FILENO)) {
            draw(done, total, what);
        }
    }
    return !received_signal;
}

qc_progress cli_progress(void) {
    /* A second signal ends the process at once. */
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESETHAND};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    struct sigaction on_hangup;
    if (sigaction(SIGHUP, NULL, &on_hangup) == 0 && on_hangup.sa_handler != SIG_IGN) { /* nohup */
        sigaction(SIGHUP, &action, NULL);
    }
    next_draw_ms = now_ms() + FIRST_DRAW_MS;
    return (qc_progress){.report = report};
}

void cli_progress_clear(void) {
    if (drawn) {
        fputs("\r\033[K", stderr);
        drawn = false;
    }
}

void cli_progress_finish(void) {
    cli_progress_clear();
    if (received_signal) {
        raise(received_signal);
    }
}
