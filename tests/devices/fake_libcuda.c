/* Stands in for libcuda.so.1. The driver's functions are in simulator.py. */
#include <stdint.h>
#include <stddef.h>
#include <string.h>

void *(*find_function)(const char *name);

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *status) {
    *found = strcmp(name, "cuGetProcAddress") ? find_function(name) : (void *)cuGetProcAddress_v2;
    if (status) *status = *found == NULL;
    return 0;
}
