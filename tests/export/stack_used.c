/* Runs CALL on a painted stack of its own, and prints its status and how much of the stack it changed. */
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include "lanewise.h"

enum { COUNT = 1 << 16, PAINT = 0xA5 };
static float x[COUNT];
static double y[COUNT];
static unsigned char stack[1 << 20];
static unsigned char *caller_frame;
static int status;

static void run(void) {
    caller_frame = __builtin_frame_address(0);
    status = CALL;
}

int main(void) {
    static ucontext_t outer, inner;
    for (int i = 0; i < COUNT; i++) x[i] = i % 977;
    run(); /* The dynamic linker takes stack of its own at a routine's first call. */
    memset(stack, PAINT, sizeof stack);
    getcontext(&inner);
    inner.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    inner.uc_link = &outer;
    makecontext(&inner, run, 0);
    swapcontext(&outer, &inner);
    unsigned char *lowest = stack;
    while (*lowest == PAINT) lowest++;
    printf("%d %td\n", status, caller_frame - lowest);
}
