// Ways to die in native code. Built without optimisation, so that every function keeps its frame.
#include <cassert>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <pthread.h>
#include <stdexcept>
#include <unistd.h>

namespace codec {
int read_header(int *header) { return *header; }
}

static void *in_native_thread(void *) { return (void *)(long)codec::read_header(nullptr); }

extern "C" {
int null_read() { return codec::read_header(nullptr); }
void just_abort() { abort(); }
void after_just_abort() {}
void failed_assert() { assert(1 + 1 == 3); }
void uncaught() { throw std::runtime_error("no such codec"); }
void wild_call() { ((void (*)())0x1234)(); }
void illegal() { __builtin_trap(); }
void deadlock() { for (;;) pause(); }
int overflow() { volatile char pad[256] = {}; return overflow() + pad[0]; }
void call_back(void (*callback)()) { callback(); }

void double_free() {
    void *block = malloc(40);
    free(block);
    free(block);
}

void smashed_stack() {
    char buffer[8];
    volatile size_t size = 512;
    memset(buffer, 0x41, size);
}

void watchdog() {
    sigevent event = {};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGABRT;
    itimerspec soon = {{}, {0, 1000}};
    timer_t timer;
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    timer_settime(timer, 0, &soon, nullptr);
    deadlock();
}

void native_thread() {
    pthread_t thread;
    pthread_create(&thread, nullptr, in_native_thread, nullptr);
    pthread_join(thread, nullptr);
}
}
