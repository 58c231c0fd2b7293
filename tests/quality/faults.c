/* Native faults for the quality suite. Each takes the sample's index, and whether that sample is a damaged one. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

static volatile int *nowhere;

static int one_in(unsigned n) {
    unsigned draw;
    getrandom(&draw, sizeof draw, 0);
    return draw % n == 0;
}

static int shared_file(int index) {
    char name[40];
    sprintf(name, "/frames-%d-%d", getpid(), index);
    return shm_open(name, O_CREAT | O_RDWR, 0600);
}

void fill_shared(int index, int damaged) {
    int file = shared_file(index);
    ftruncate(file, 1 << 20);
    memset(mmap(NULL, 1 << 20, PROT_WRITE, MAP_SHARED, file, 0), 1, 1 << 20);
    close(file);
}

void reserve_shared(int index, int damaged) {
    int file = shared_file(index);
    if (fallocate(file, 0, 0, 1 << 20)) perror("/dev/shm"), exit(1);
    close(file);
}

void leak_stream(int index, int damaged) { fgetc(fopen("/dev/zero", "r")); }

void leak_socket(int index, int damaged) {
    if (socket(AF_UNIX, SOCK_STREAM, 0) < 0) perror("socket"), exit(1);
}

void leak_heap(int index, int damaged) {
    char *frame = malloc(4 << 20);
    if (!frame) fputs("decoder: out of memory\n", stderr), abort();
    memset(frame, 1, 4 << 20);
}

/* It never unmaps the frames that it has decoded. */
void leak_mapping(int index, int damaged) {
    memset(mmap(NULL, 2 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 2 << 20);
}

/* It keeps its latest frames, and frees each in time. */
void keep_recent(int index, int damaged) {
    static char *ring[12];
    static int slot;
    free(ring[slot = (slot + 1) % 12]);
    memset(ring[slot] = malloc(2 << 20), 1, 2 << 20);
}

#ifdef __x86_64__
// FMA4 would not do here: the first Zen CPUs run it, although they do not list it.
void xop(int index, int damaged) { __asm__(".byte 0x8f, 0xe8, 0x78, 0xc2, 0xc0, 0x01"); }
void now3d(int index, int damaged) { if (damaged) __asm__(".byte 0x0f, 0x0e"); }
#endif

void null_read(int index, int damaged) { if (damaged) *nowhere; }
void trap(int index, int damaged) { if (damaged) __builtin_trap(); }
void spin(int index, int damaged) { while (damaged); }
void always(int index, int damaged) { *nowhere; }
void by_chance(int index, int damaged) { if (one_in(100)) *nowhere; }

void wrap_around(int index, int damaged) {
    static int calls;
    if (++calls == 45) *nowhere;
}

void after_damaged(int index, int damaged) {
    static int last = -100;
    if (damaged && index / 8 == last / 8) abort();
    if (damaged) last = index;
}

void overrun(int index, int damaged) {
    static char *ring[10];
    static int slot;
    free(ring[slot = (slot + 1) % 10]);
    memset(ring[slot] = malloc(3000), 0xff, damaged ? 3008 : 3000);
}

void free_early(int index, int damaged) {
    static char *ring[12];
    static int slot;
    if (ring[slot = (slot + 1) % 12]) munmap(ring[slot] + *ring[slot], 4096);
    ring[slot] = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (damaged) mprotect(ring[slot], 4096, PROT_NONE);
}

/* It writes over the block that lies next to its own, and so crashes only where the heap has put that one. */
void overrun_into_neighbour(int index, int damaged) {
    static char *row;
    static int **next;
    static int value;
    if (!row) row = malloc(4096), next = malloc(4096), *next = &value;
    memset(row, 0x41, damaged ? 4096 + 64 : 4096);
    if (one_in(40)) value = **next;
}

static struct frame { long header[4]; int *pixels; } *last_frame;
static void drop_frame(void) { free(last_frame); }

void read_after_free(int index, int damaged) {
    static int pixel, calls;
    if (!last_frame) last_frame = calloc(1, 2000), last_frame->pixels = &pixel;
    if (damaged) drop_frame(), memset(malloc(2000), 0x41, 2000);
    if (++calls % 10 == 0 && !damaged) pixel = *last_frame->pixels;
}

void write_after_free(int index, int damaged) {
    long *counts = malloc(700), *totals = malloc(700);
    free(totals), free(counts);
    if (damaged) counts[0] = 0x4141414141414141;
}

/* So large a block has a mapping of its own, with room to spare in its last page. */
void overrun_of_spare_block(int index, int damaged) {
    static char *block;
    if (!block) block = malloc(64 << 20);
    if (damaged) block[(64 << 20) + 100] = 1;
}

/* These two abort with glibc's words for a damaged heap, whatever the heap's layout is. */
static void abort_as_glibc(void) { fputs("corrupted double-linked list\n", stderr), abort(); }

void overrun_then_abort(int index, int damaged) {
    overrun_of_spare_block(index, damaged);
    if (damaged) abort_as_glibc();
}

void overrun_then_abort_once(int index, int damaged) {
    char mark[4096];
    overrun_of_spare_block(index, damaged);
    snprintf(mark, sizeof mark, "%s.aborted", getenv("ROLLCAGE_DIR"));
    if (index == 50 && open(mark, O_CREAT | O_EXCL, 0600) >= 0) abort_as_glibc();
}

void harmless_overrun(int index, int damaged) { free(memset(malloc(20), 1, damaged ? 21 : 20)); }

void clobber_table(int index, int damaged) {
    static struct { char title[8]; int (*flush)(void); } state = {"", getpid};
    static int calls;
    memset(state.title, 'x', damaged ? 16 : 8);
    if (++calls % 20 == 0) state.flush();
}

void device_buffer(int index, int damaged) {
    static char *buffer;
    if (!buffer) madvise(buffer = mmap(NULL, 64 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 64 << 20, MADV_DONTFORK);
    buffer[index] = 1;
}

static pthread_mutex_t requests = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int asked;

static void *serve(void *unused) {
    pthread_mutex_lock(&requests);
    for (;; asked = 0, pthread_cond_broadcast(&changed))
        while (!asked) pthread_cond_wait(&changed, &requests);
}

void thread_pool(int index, int damaged) {
    static pthread_t thread;
    if (!thread) pthread_create(&thread, NULL, serve, NULL);
    pthread_mutex_lock(&requests);
    asked = 1;
    pthread_cond_broadcast(&changed);
    while (asked) pthread_cond_wait(&changed, &requests);
    pthread_mutex_unlock(&requests);
}

void stale_session(int index, int damaged) {
    static int owner;
    if (!owner) owner = getpid();
    if (owner != getpid() && one_in(60)) *nowhere;
}

void read_record(int file, int index) {
    int found;
    lseek(file, index * sizeof found, SEEK_SET);
    usleep(300);
    if (read(file, &found, sizeof found) != sizeof found || found != index) abort();
}
