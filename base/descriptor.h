/* File descriptors in a process whose standard streams may be closed. The next file to be opened
 * then takes the number of one, and with it whatever anyone prints. */
#ifndef BASE_DESCRIPTOR_H
#define BASE_DESCRIPTOR_H

#include <stdbool.h>

/* Moves a new close-on-exec descriptor off 0, 1 and 2. Returns -1, with errno, if it is given -1
 * or no other number is free. */
int above_standard_streams(int descriptor);

/* Whether 1 or 2 is an output stream, and not closed or some file that took its number. */
bool is_standard_output(int descriptor);

#endif
