/* Right and wrong uses of the heap. Each takes the sample's index, and whether that sample is a damaged one. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

void fill(char *block, int size) { for (int i = 0; i < size; i++) block[i] = 1; }
static void fill_and_free(char *block, int size) { fill(block, size), free(block); }

void far_too_much(int index, int damaged) { fill_and_free(malloc(100000), damaged ? 100100 : 100000); }
void one_byte_too_many(int index, int damaged) { fill_and_free(malloc(21), 21 + damaged); }
void past_an_aligned_block(int index, int damaged) { fill_and_free(aligned_alloc(64, 1000), 1000 + 4 * damaged); }
void past_a_shrunk_block(int index, int damaged) { fill_and_free(realloc(calloc(9, 999), 640), 640 + damaged); }
void past_a_block_that_is_kept(int index, int damaged) { fill(malloc(35), 35 + damaged); }

void past_a_block_of_the_first_sample(int index, int damaged) {
    static char *block;
    fill(block = block ?: malloc(1001), 1001 + damaged);
}

void before_the_start(int index, int damaged) { char *block = malloc(64); fill(block - damaged, 64), free(block); }
void after_free(int index, int damaged) { char *block = malloc(300); free(block), fill(block, damaged); }
void after_realloc(int index, int damaged) { char *old = malloc(300); free(realloc(old, 9000)), fill(old, damaged); }
void freed_twice(int index, int damaged) { char *block = malloc(300); free(block), free(damaged ? block : NULL); }
void frees_the_middle(int index, int damaged) { free((char *)calloc(1, 300) + 32 * damaged); }

static void *in_a_thread(void *damaged) { far_too_much(0, damaged != NULL); return NULL; }

void on_another_thread(int index, int damaged) {
    pthread_t thread;
    pthread_create(&thread, NULL, in_a_thread, damaged ? &thread : NULL), pthread_join(thread, NULL);
}

/* It holds more blocks than vm.max_map_count would let have a page each, and still needs mappings of its own. */
void among_many_blocks(int index, int damaged) {
    static char *many[80000];
    if (!many[0]) for (int i = 0; i < 80000; i++) assert(many[i] = malloc(600));
    for (int i = 0; i < 100; i++) assert(mmap(NULL, 4096, i % 2, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    fill_and_free(malloc(20000), 20000 + 8 * damaged);
}

/* Everything below is correct, or harmless. */

void reads_past_the_end(int index, int damaged) {
    volatile char *block = calloc(1, 4096);
    for (int i = 0; i < 4096 + 64; i++) block[i];
    free((char *)block);
}

char *make_block(int size) { return memset(malloc(size), 7, size); }

void keeps_every_promise_of_malloc(int index, int damaged) {
    size_t size = 1 + index * 997;
    void *aligned;
    for (size_t alignment = 8; alignment <= 1 << 16; alignment *= 2) {
        assert(!posix_memalign(&aligned, alignment, size) && (uintptr_t)aligned % alignment == 0);
        fill_and_free(aligned, malloc_usable_size(aligned));
        assert((uintptr_t)(aligned = memalign(alignment, size)) % alignment == 0);
        fill_and_free(aligned, size);
    }
    assert(posix_memalign(&aligned, 24, 1) == EINVAL);
    assert((uintptr_t)(aligned = pvalloc(size)) % getpagesize() == 0);
    assert(malloc_usable_size(aligned) % getpagesize() == 0);
    free(aligned), free(valloc(size)), free(NULL), free(strdup("made by libc"));
    assert(!malloc(SIZE_MAX - 8) && errno == ENOMEM && !calloc(SIZE_MAX / 2, 4) && !malloc_usable_size(NULL));
    for (int turn = 0; turn < 100; turn++) {
        char *zeros = calloc(size, 1), *empty = malloc(0);
        assert((uintptr_t)zeros % 16 == 0 && !zeros[0] && !zeros[size - 1] && empty);
        fill_and_free(zeros, size), free(empty);
    }
    char *grown = realloc(make_block(size), 2 * size);
    assert(grown[0] == 7 && grown[size - 1] == 7 && !realloc(grown, SIZE_MAX - 8) && !realloc(grown, 0));
}

static volatile int busy;

static void *churn(void *unused) {
    for (int size = 1; busy; size = size * 7 % 9973) {
        char *block = make_block(size);
        assert(block[size - 1] == 7), free(block);
    }
    return NULL;
}

void forks_while_threads_allocate(int index, int damaged) {
    pthread_t threads[3];
    int status;
    busy = 1;
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, churn, NULL);
    if (!fork()) keeps_every_promise_of_malloc(1, 0), _exit(0);
    wait(&status), busy = 0;
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    assert(status == 0);
}
