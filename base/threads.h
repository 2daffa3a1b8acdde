#ifndef BASE_THREADS_H
#define BASE_THREADS_H

/* How many threads a request means: 0 is as many as OpenMP would use. */
int thread_count(int requested);

/* Between these two, OpenBLAS stays on its caller's thread, so OpenMP threads may call it. Its
 * thread count is global; pairs may nest or overlap, and the last to end restores it. */
void blas_serial_begin(void);
void blas_serial_end(void);

#endif
