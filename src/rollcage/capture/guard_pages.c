/* This is the guard-page allocator, which stops a process at the write that damages its heap. Only trials and the
 * workers of a scan switch it on. guard_pages.py does that, and says why it is not loaded by LD_PRELOAD.
 *
 * Each block lies at the end of a slot of whole pages, and the page after the slot is read-only. So a write past the
 * end faults, while the harmless reads past the end that vectorised code makes do not. A freed slot is sealed, which
 * makes it inaccessible, and waits behind others before it is used again.
 *
 * Alignment leaves a gap between a block and that page. The gap, and the bytes before the block, hold a pattern that
 * is checked at `free` and by `rollcage_guard_check`. The pattern is the only protection of Python's small objects,
 * which are too many for a page each, and of any block once the process is near vm.max_map_count. A freed block that
 * is not sealed begins with the pattern too.
 *
 * Once this is on, glibc's allocator never runs again, and the blocks that it gave out earlier are never freed.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <gnu/lib-names.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PATTERN 0xcb
#define HEADER 16 /* A block follows its number, which takes 8 bytes, and 8 bytes of the pattern. */
#define MOST_PATTERN 1024
#define NUMBER_MASK 0x9e3779b97f4a7c15u
#define PER_TABLE 16384
#define CLASSES 192
#define MOST_RECENT 4096
#define CHUNK (1 << 20)
#define MOST_IDLE (256 << 20) /* Once freed slots hold this much, further large ones give their memory back. */
#define SMALL 512 /* Python serves blocks up to this size from its own pools. */
#define WAITING_BYTES(sealed) ((sealed) ? 16 << 20 : 32 << 10) /* So much of a class is freed before any is reused. */
#define WIPE_ON_FORK 18 /* This is MADV_WIPEONFORK, which older headers and kernels before 4.14 lack. */
#define CALLER __builtin_return_address(0)

enum { OVERRUN = 1, UNDERRUN, USE_AFTER_FREE, DOUBLE_FREE }; /* native.py has the same numbers. */

typedef struct block {
    char *slot, *start;
    size_t room, size;
    void *allocated_by, *freed_by;
    struct block *next;
    uint64_t number;
    unsigned step; /* This is the value of `step` when the block was allocated or, once it is freed, when that was. */
    char live, has_page, sealed, has_pattern, is_idle, of_python;
} block;

/* Python code sets these fields. guard_pages.py has the same layout. */
struct {
    size_t pages_left; /* So many more slots may get a read-only page. Each takes two mappings. */
    size_t pages_kept; /* The last so many of those are kept for blocks that are not small. */
    size_t seals;      /* If this is 0, freed blocks only get the pattern, which saves two system calls for each. */
    size_t exact_size; /* A block of this size always is sealed, and gives up its alignment to end at the page. */
    size_t exact_in_python; /* If this is 0, that does not apply to Python's blocks. */
} rollcage_guard_settings;
#define S rollcage_guard_settings

/* The kernel zeroes this in a forked child, where a thread that is gone may have been changing it. A fork handler
 * could not take the lock instead, because the handlers of other libraries wait for threads that call `free`. */
static struct {
    char lock;
    struct queue { block *first, *last; size_t count; } freed[2][CLASSES];
    block *recent[MOST_RECENT];
    size_t recent_count, chunk_left, idle_bytes;
    char *chunk;
} *shared;

static block *tables[65536];
static size_t count, page;
static unsigned step, checked_all_at;
static struct { block *block; int kind; char *address, *reach; } found;

static void lock(void) { while (__atomic_test_and_set(&shared->lock, __ATOMIC_ACQUIRE)) sched_yield(); }
static void unlock(void) { __atomic_clear(&shared->lock, __ATOMIC_RELEASE); }
static void forget_shared(void) { memset(shared, 0, sizeof *shared); }
static block *numbered(size_t number) { return &tables[number / PER_TABLE][number % PER_TABLE]; }

static void *map(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* Return the block that starts at this address, or NULL if another allocator gave it out. */
static block *block_at(char *start) {
    uint64_t number;
    if (!start) return NULL;
    memcpy(&number, start - HEADER, sizeof number);
    return (number ^= NUMBER_MASK) < count && numbered(number)->start == start ? numbered(number) : NULL;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static size_t pattern_after(block *b) { return least(b->slot + b->room - (b->start + b->size), MOST_PATTERN); }

static void stop(block *b, int kind, char *address, char *reach) {
    found.block = b, found.kind = kind, found.address = address, found.reach = reach;
    unlock(); /* The crash handler's unwinder may allocate. */
    abort();
}

static void check_pattern(block *b, int kind, char *from, size_t size) {
    char *reach = from + size;
    if (!size || (*from == (char)PATTERN && !memcmp(from, from + 1, size - 1))) return;
    while (*from == (char)PATTERN) from++;
    while (reach[-1] == (char)PATTERN) reach--;
    stop(b, kind, from, reach);
}

static void check_end(block *b) { if (b->live) check_pattern(b, OVERRUN, b->start + b->size, pattern_after(b)); }

static void check_start(block *b) {
    if (b->live) check_pattern(b, UNDERRUN, b->start - 8, 8);
    else if (b->has_pattern) check_pattern(b, USE_AFTER_FREE, b->start, least(b->size, MOST_PATTERN));
}

/* Round a size up to a number of units that has three significant bits, and return the queue for that class. */
static struct queue *class_of(size_t *size, int has_page) {
    int unit = has_page ? __builtin_ctzl(page) : 4;
    size_t last = (*size - 1) >> unit;
    int shift = last < 8 ? 0 : 61 - __builtin_clzl(last);
    *size = ((last >> shift) + 1) << shift << unit;
    return &shared->freed[has_page][4 * shift + (last >> shift)];
}

static char *new_slot(size_t room, int has_page) {
    char *slot;
    if (has_page) {
        if (!(slot = map(room + page))) return NULL;
        if (!mprotect(slot + room, page, PROT_READ)) return S.pages_left--, slot;
        munmap(slot, room + page);
        return S.pages_left = 0, NULL;
    }
    if (room > CHUNK / 8) return map(room);
    if (shared->chunk_left < room) shared->chunk_left = (shared->chunk = map(CHUNK)) ? CHUNK : 0;
    return shared->chunk_left ? shared->chunk + (shared->chunk_left -= room) : NULL;
}

/* Return a block whose slot has at least this much room. It is a new one, and so all zeros, if it has no `start`. */
static block *take(size_t room, int has_page, int may_add) {
    struct queue *freed = class_of(&room, has_page);
    block *b = freed->first;
    if (b && (!may_add || (freed->count > 2u * b->sealed && freed->count * room > WAITING_BYTES(b->sealed)))) {
        check_start(b);
        if (b->sealed && mprotect(b->slot, room, PROT_READ | PROT_WRITE)) return NULL;
        freed->first = b->next, freed->count--, b->sealed = b->has_pattern = 0;
        if (b->is_idle) shared->idle_bytes -= room;
        return b;
    }
    block **table = &tables[count / PER_TABLE];
    if (!may_add || table == tables + sizeof tables / sizeof *tables) return NULL;
    if (!*table && !(*table = map(PER_TABLE * sizeof(block)))) return NULL;
    *(b = numbered(count)) = (block){.slot = new_slot(room, has_page), .room = room, .number = count};
    b->has_page = has_page;
    return b->slot ? count++, b : NULL;
}

static void *allocate(size_t size, size_t alignment, int zeroed, int of_python, void *caller) {
    int is_exact = size && size == S.exact_size && (!of_python || S.exact_in_python), error = errno;
    block *b = NULL;
    if ((size | alignment) >> 46) return errno = ENOMEM, NULL;
    alignment = alignment > 16 ? (size_t)2 << (63 - __builtin_clzl(alignment - 1)) : 16;
    size_t room = HEADER + ((size + 15) & ~(size_t)15) + alignment - 16;
    of_python = of_python && size <= SMALL;
    lock();
    if (is_exact || !of_python) b = take(room, 1, S.pages_left > (size > SMALL || is_exact ? 0 : S.pages_kept));
    if (!b && !(b = take(room + 16, 0, 1))) return unlock(), errno = ENOMEM, NULL;
    char *start = b->slot + b->room - size - (b->has_page ? 0 : 16);
    zeroed = zeroed && b->start;
    b->start = start -= is_exact && b->has_page ? 0 : (uintptr_t)start & (alignment - 1);
    b->size = size, b->allocated_by = caller, b->step = step, b->of_python = of_python;
    uint64_t header[2] = {b->number ^ NUMBER_MASK, PATTERN * 0x0101010101010101u};
    memcpy(start - HEADER, header, HEADER);
    memset(start + size, PATTERN, pattern_after(b));
    __atomic_store_n(&b->live, 1, __ATOMIC_RELEASE);
    if (shared->recent_count++ < MOST_RECENT) shared->recent[shared->recent_count - 1] = b;
    unlock();
    errno = error;
    return zeroed ? memset(start, 0, size) : start;
}

static void release(block *b, void *caller) {
    int error = errno;
    if (!b) return;
    lock();
    if (!b->live) stop(b, DOUBLE_FREE, b->start, b->start);
    check_end(b), check_start(b);
    b->live = 0, b->freed_by = caller, b->step = step;
    b->is_idle = b->room <= CHUNK / 8 || shared->idle_bytes + b->room <= MOST_IDLE;
    if (b->is_idle) shared->idle_bytes += b->room;
    else madvise(b->slot, b->room, MADV_DONTNEED);
    b->sealed = b->has_page && (S.seals || b->size == S.exact_size) && !mprotect(b->slot, b->room, PROT_NONE);
    if (!b->sealed) memset(b->start, PATTERN, least(b->size, MOST_PATTERN));
    __atomic_store_n(&b->has_pattern, !b->sealed, __ATOMIC_RELEASE);
    struct queue *freed = class_of(&b->room, b->has_page);
    *(freed->count++ ? &freed->last->next : &freed->first) = b;
    freed->last = b, b->next = NULL;
    unlock();
    errno = error;
}

static size_t usable_size(char *start) {
    block *b = block_at(start);
    if (b || !start) return b ? b->size : 0;
    size_t chunk = ((size_t *)start)[-1]; /* glibc keeps the size here. Bit 1 marks a block with its own mapping. */
    return (chunk & ~(size_t)7) - (chunk & 2 ? 16 : 8);
}

/* Free a block of ours. For any other, abort as glibc would unless it looks like one of glibc's. */
static void release_at(char *start, void *caller) {
    static const char complaint[] = "free(): invalid pointer\n";
    block *b = block_at(start);
    if (b || !start) return release(b, caller);
    size_t chunk = ((size_t *)start)[-1];
    if ((uintptr_t)start % 16 == 0 && !(chunk & 8) && chunk >= 32 && !(chunk >> 46)) return;
    if (write(2, complaint, sizeof complaint - 1)) abort();
}

/* A block always moves, so that a pointer to its old place is caught, and a block of glibc's comes under guard. */
static void *move(char *old, size_t size, int of_python, void *caller) {
    size_t kept = usable_size(old);
    void *start = allocate(size, 0, 0, of_python, caller);
    if (start && old) memcpy(start, old, least(kept, size)), release_at(old, caller);
    return start;
}

static size_t product(size_t a, size_t b) { return __builtin_mul_overflow(a, b, &a) ? SIZE_MAX : a; }
static void *our_malloc(size_t size) { return allocate(size, 0, 0, 0, CALLER); }
static void *our_calloc(size_t n, size_t size) { return allocate(product(n, size), 0, 1, 0, CALLER); }
static void our_free(void *start) { release_at(start, CALLER); }
static void *our_memalign(size_t alignment, size_t size) { return allocate(size, alignment, 0, 0, CALLER); }
static void *our_valloc(size_t size) { return allocate(size, page, 0, 0, CALLER); }
static void *our_pvalloc(size_t size) { return our_valloc(product(size / page + (size % page > 0), page)); }

static void *our_realloc(void *old, size_t size) {
    return old && !size ? release_at(old, CALLER), NULL : move(old, size, 0, CALLER);
}

static int our_posix_memalign(void **result, size_t alignment, size_t size) {
    if (alignment < sizeof(void *) || alignment & (alignment - 1)) return EINVAL;
    void *start = allocate(size, alignment, 0, 0, CALLER);
    return start ? *result = start, 0 : ENOMEM;
}

/* Python and NumPy keep small blocks in caches of their own, which `malloc` never sees. Both take an allocator of this
 * layout. For Python, `context` is the allocator that it had before. For NumPy it is NULL. */
typedef struct allocator {
    struct allocator *context;
    void *(*malloc)(struct allocator *, size_t), *(*calloc)(struct allocator *, size_t, size_t);
    void *(*realloc)(struct allocator *, void *, size_t), (*free)(struct allocator *, void *);
} allocator;

static void *hook_malloc(allocator *earlier, size_t size) { return allocate(size, 0, 0, !!earlier, CALLER); }

static void *hook_calloc(allocator *earlier, size_t n, size_t size) {
    return allocate(product(n, size), 0, 1, !!earlier, CALLER);
}

static void *hook_realloc(allocator *earlier, void *old, size_t size) {
    if (earlier && old && !block_at(old)) return earlier->realloc(earlier->context, old, size);
    return move(old, size, !!earlier, CALLER);
}

static void hook_free(allocator *earlier, void *start) {
    block *b = block_at(start);
    if (earlier && !b) earlier->free(earlier->context, start);
    else release(b, CALLER);
}

/* This is a PyDataMem_Handler of NumPy's. */
struct { char name[127]; uint8_t version; allocator hooks; } rollcage_guard_numpy = {
    "rollcage", 1, {NULL, hook_malloc, hook_calloc, hook_realloc, hook_free}};

/* Take over one of Python's domains of allocation, given PyMem_GetAllocator and PyMem_SetAllocator. */
void rollcage_guard_python(int domain, void (*get)(int, allocator *), void (*set)(int, allocator *)) {
    static allocator earlier[3];
    allocator ours = rollcage_guard_numpy.hooks;
    get(domain, ours.context = &earlier[domain]);
    set(domain, &ours);
}

/* These instructions jump to the address that follows them. With it they take 16 bytes, which functions align to. */
#if defined(__x86_64__)
#define JUMP "\x66\x90\xff\x25\0\0\0\0" /* nop; jmp *0(%rip) */
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#define JUMP "\x50\0\0\x58\0\x02\x1f\xd6" /* ldr x16, .+8; br x16 */
#else
#define JUMP ""
#endif

/* Send every call of glibc's allocator in this process here. Return 0, or else an error number and change nothing. */
int rollcage_guard_start(void) {
    struct { const char *name; void *ours; char *theirs; } *f, functions[] = {
        {"free", our_free}, {"malloc_usable_size", usable_size}, {"realloc", our_realloc}, {"malloc", our_malloc},
        {"calloc", our_calloc}, {"memalign", our_memalign}, {"aligned_alloc", our_memalign}, {"valloc", our_valloc},
        {"pvalloc", our_pvalloc}, {"posix_memalign", our_posix_memalign}, {NULL}};
    void *libc = dlopen(LIBC_SO, RTLD_NOW | RTLD_NOLOAD);
    uintptr_t low = UINTPTR_MAX, high = 0;
    page = sysconf(_SC_PAGESIZE);
    for (f = functions; f->name; f++) {
        uintptr_t at = (uintptr_t)(f->theirs = libc ? dlsym(libc, f->name) : NULL);
        if (!at || sizeof JUMP < 8) return ENOSYS;
        for (__typeof__(f) other = functions; other < f; other++)
            if (other->theirs != f->theirs && labs(other->theirs - f->theirs) < 16) return ENOSYS;
        low = at < low ? at & -page : low, high = at + 16 > high ? at + 16 : high;
    }
    if (!(shared = map(sizeof *shared))) return errno;
    if (madvise(shared, sizeof *shared, WIPE_ON_FORK)) pthread_atfork(NULL, NULL, forget_shared);
    if (mprotect((void *)low, high - low, PROT_READ | PROT_WRITE | PROT_EXEC)) return errno;
    for (f = functions; f->name; f++) memcpy(mempcpy(f->theirs, JUMP, sizeof JUMP - 1), &f->ours, 8);
    __builtin___clear_cache((char *)low, (char *)high);
    mprotect((void *)low, high - low, PROT_READ | PROT_EXEC);
    return 0;
}

/* End a step of the work, such as a sample, and abort if a pattern has been overwritten. Unless `all` is set, only the
 * blocks allocated during the step are checked. Ends come first, as an overrun may reach the next block's start. */
void rollcage_guard_check(int all) {
    lock();
    all |= shared->recent_count > MOST_RECENT && shared->recent_count > count / 8;
    size_t total = all ? count : least(shared->recent_count, MOST_RECENT);
    for (size_t i = 0; i < total; i++) check_end(all ? numbered(i) : shared->recent[i]);
    for (size_t i = 0; i < total; i++) check_start(all ? numbered(i) : shared->recent[i]);
    shared->recent_count = 0, step++;
    if (all) checked_all_at = step;
    unlock();
}

/* Describe the damage, if that is why the process is dying. The crash handler calls this with the faulting address. */
void rollcage_guard_explain(char *address, void (*field)(const char *, uint64_t)) {
    int by_pattern = found.kind && found.kind != DOUBLE_FREE;
    for (size_t i = 0; address && !found.kind && i < count; i++) {
        block *b = numbered(i);
        if (!b->has_page || address < b->slot || address >= b->slot + b->room + page) continue;
        if (b->live != (address >= b->slot + b->room)) return; /* A stray pointer has only happened to land here. */
        found.block = b, found.address = address, found.reach = NULL, found.kind = b->live ? OVERRUN : USE_AFTER_FREE;
    }
    block *b = found.block;
    if (!b) return;
    field("kind", found.kind);
    field("address", (uintptr_t)found.address);
    field("start", (uintptr_t)b->start);
    field("size", b->size);
    field("of_python", b->of_python);
    field("in_this_step", b->step == step || (by_pattern && checked_all_at == step));
    if (by_pattern) field("reach", (uintptr_t)found.reach);
    field("caller", (uintptr_t)(b->live ? b->allocated_by : b->freed_by));
}
