/* Where the wrong elements lie. Several seeds and probes are laid over one another, since a place
 * that belongs to the data moves and one that belongs to the kernel stays. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/axis.h"
#include "verify/diagnosis/steps.h"
#include "verify/diagnosis/view.h"

enum {
    RUNS = 8,
    MIN_RUNS = 4
};

static const axis_words row_words = {"Only",      "rows",       " are wrong", "row-tail",
                                     "last-rows", "first-rows", "row-range",  "row-period"};
static const axis_words column_words = {"Only",         "columns",      " are wrong",
                                        "column-tail",  "last-columns", "first-columns",
                                        "column-range", "column-period"};

static int64_t cell_size(int64_t length, int64_t cells) {
    int64_t size = 1;
    while (size * cells < length) {
        size *= 2;
    }
    return size;
}

static void draw_map(const comparison *c, error_map *map) {
    int64_t counts[MAP_ROWS][MAP_COLUMNS] = {{0}};
    int64_t rows = c->actual.rows;
    int64_t columns = c->actual.columns;
    *map = (error_map){c->name, rows, columns, cell_size(rows, MAP_ROWS),
                       cell_size(columns, MAP_COLUMNS)};
    for (int64_t i = 0; comparison_next_wrong(c, &i); i++) {
        counts[i / columns / map->cell_rows][i % columns / map->cell_columns]++;
    }
    for (int64_t row = 0; row * map->cell_rows < rows; row++) {
        for (int64_t column = 0; column * map->cell_columns < columns; column++) {
            int64_t size = min_i64(map->cell_rows, rows - row * map->cell_rows) *
                           min_i64(map->cell_columns, columns - column * map->cell_columns);
            int64_t count = counts[row][column];
            char some = count < size ? '+' : '#';
            map->lines[row][column] = count == 0 ? '.' : some;
        }
    }
}

static case_axis dimension_of(const check_case *c, int64_t length, bool is_row) {
    static const case_axis likeliest[][3] = {{DIMENSION_N, DIMENSION_K, DIMENSION_M},
                                             {DIMENSION_M, DIMENSION_N, DIMENSION_K}};
    for (size_t i = 0; i < 3; i++) {
        if (case_size(c, likeliest[is_row][i]) == length) {
            return likeliest[is_row][i];
        }
    }
    return DIMENSION_COUNT;
}

typedef struct survey {
    axis_tally rows, columns;
    int32_t output;
    int runs;
} survey;

static void add_run(survey *s, const attempt *a) {
    comparison c;
    if (!compare_first_wrong(a, &c) || c.output != s->output || c.actual.rows != s->rows.length ||
        c.actual.columns != s->columns.length) {
        return;
    }
    s->runs++;
    for (int64_t i = 0; comparison_next_wrong(&c, &i); i++) {
        axis_mark(&s->rows, i / c.actual.columns, s->runs);
        axis_mark(&s->columns, i % c.actual.columns, s->runs);
    }
}

static void add_other_runs(diagnosis_run *run, const check_case *large, survey *s) {
    int32_t dense = probe_named(run, "dense");
    for (int turn = 1; turn < (case_is_large(large) ? MIN_RUNS : RUNS); turn++) {
        check_case other = reseeded(*large, turn);
        other.probe = turn == 1 && dense >= 0 ? dense : other.probe;
        attempt a;
        if (diagnosis_run_attempt(run, &other, &a) == ANSWER_FAILS) {
            add_run(s, &a);
        }
        attempt_free(&a);
    }
}

static void survey_places(diagnosis_run *run, const attempt *first, const comparison *c) {
    survey s = {.output = c->output};
    if (axis_open(run, &s.rows, c->actual.rows) && axis_open(run, &s.columns, c->actual.columns)) {
        add_run(&s, first);
        add_other_runs(run, &first->c, &s);
    }
    /* A real layer's weights are the same on every seed, and so may be the rows that get a NaN. */
    if (s.runs >= MIN_RUNS && !first->c.layer && first->c.probe != probe_named(run, "isolation")) {
        /* Where an expert's rows lie depends on the routing, and says nothing of the kernel. */
        run->placed = run->by_row =
            !first->c.experts &&
            axis_report(run, &s.rows, dimension_of(&first->c, s.rows.length, true), &row_words);
        run->placed |= axis_report(run, &s.columns,
                                   dimension_of(&first->c, s.columns.length, false), &column_words);
    }
    axis_free(&s.rows);
    axis_free(&s.columns);
}

void find_places(diagnosis_run *run, const check_case *large) {
    attempt a;
    comparison c;
    if (diagnosis_run_attempt(run, large, &a) == ANSWER_FAILS && compare_first_wrong(&a, &c)) {
        draw_map(&c, &run->diagnosis->map);
        survey_places(run, &a, &c);
    }
    attempt_free(&a);
}
