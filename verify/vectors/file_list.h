#ifndef VERIFY_VECTORS_FILE_LIST_H
#define VERIFY_VECTORS_FILE_LIST_H

#include <quantcheck/base.h>

typedef struct file_list {
    char **paths;
    size_t count;
} file_list;

/* The named files, and the .json files below the named folders in order of name. Links are
 * followed, and a file that is reached twice is listed once. `list` is fit for file_list_free even
 * on failure. */
qc_status file_list_collect(const char *const *roots, size_t root_count, file_list *list,
                            qc_error *error);
void file_list_free(file_list *list);

#endif
