/* This is the crash handler. It uses no Python API, no heap and no lock.
 *
 * It writes what only the dying process can know to a report, which report.py reads. It then starts the inspector
 * (inspector.py), keeps the process alive until that has taken a snapshot, and lets the signal end the process.
 * Because the inspector is started from here, nothing has to be running beforehand, so a lone process or a Ray
 * worker is covered just as a rank under `rollcage run` is.
 *
 * Each function that it calls in a handler is async-signal-safe by POSIX, or is in glibc a bare system call,
 * sigsetjmp or the read of a constant. The exception is the unwinder, which may take the dynamic loader's lock, and
 * may allocate for frames that a JIT has registered. If the unwinder gets stuck, an alarm ends a crashed process,
 * and the training process kills a hung one.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#define MOST_FRAMES 400
#define STACK_SIZE (256 * 1024)
#define PARK_SIGNAL (SIGRTMAX - 4)
/* These are offsets in a worker's status page. worker/status_page.py has the same numbers. */
#define CRASHING_OFFSET 48
#define KNOWN_OFFSET 256
#define MOST_KNOWN 64

/* Python code sets these fields. handler.py has the same layout. */
struct {
    int report;        /* The report goes to this descriptor, to which faulthandler writes too. */
    int worker;        /* In this pid, `report` is the status page's file. Any other makes a file at the crash. */
    int python_signal; /* This signal makes faulthandler dump the Python stacks. */
    int hold_seconds;  /* A crashed process waits at most this long for the inspector. */
    int family;        /* This is the training process's pid. Its workers take one snapshot for each crash site. */
    int loading_thread, position, batch; /* These say what a loader without workers is fetching. */
    char *inspector[8];
    char core_folder[2048]; /* If this is set, the kernel writes a core in the folder that it and the pid name. */
    char context[8192];
    char keys[1 << 20];    /* This has a line for each recent batch. The last is being loaded. */
    char random[12288];    /* These are the generators' states when that batch began. */
    /* If guard pages are on, this adds what they know about the crash to the report. */
    void (*explain)(char *address, void (*field)(const char *, uint64_t));
} rollcage_settings;
#define S rollcage_settings

static struct sigaction previous[NSIG];
static struct { unsigned size; char text[]; } **abort_message;
static uintptr_t python_start, python_size;
static pthread_key_t stack_key;
static volatile int owner, finished, guarded;
static int report_reader;
static siginfo_t first;
static sigjmp_buf escape;
static uintptr_t frames[MOST_FRAMES];
static char interrupted[MOST_FRAMES];
static volatile int depth;

/* Run a step that may fault on a damaged stack or heap, and go on without the rest of it if it does. */
#define ATTEMPT(step) do { if (!sigsetjmp(escape, 1)) { guarded = 1; step; } guarded = 0; } while (0)

static int thread_id(void) { return (int)syscall(SYS_gettid); }
static int is_worker(void) { return S.worker == getpid(); }
static void put_bytes(int fd, const char *data, size_t size) { if (write(fd, data, size) < 0) return; }
static void put(const char *text) { put_bytes(S.report, text, strlen(text)); }
static void section(const char *name) { put("\n@@rollcage "); put(name); put("\n"); }

static char *append_number(char *end, uint64_t value, unsigned base) {
    char digits[20];
    int count = 0;
    do digits[count++] = "0123456789abcdef"[value % base]; while (value /= base);
    while (count) *end++ = digits[--count];
    *end = 0;
    return end;
}

static void field(const char *name, uint64_t value) {
    char line[64], *end = stpcpy(line, name);
    *end++ = ' ';
    end = append_number(end, value, 16);
    *end++ = '\n';
    put_bytes(S.report, line, end - line);
}

static void copy_file(const char *name, const char *path) {
    char buffer[4096];
    ssize_t size;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    section(name);
    while ((size = read(fd, buffer, sizeof buffer)) > 0) put_bytes(S.report, buffer, size);
    close(fd);
}

/* Call `visit` with each number that names an entry of a folder in /proc. Return how many there are. */
static int each_entry(const char *path, void (*visit)(int)) {
    _Alignas(struct dirent64) char entries[4096];
    long size;
    int count = 0, folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    while ((size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0)
        for (char *at = entries; at < entries + size; at += ((struct dirent64 *)at)->d_reclen) {
            int number = 0;
            char *digit = ((struct dirent64 *)at)->d_name;
            if (*digit == '.') continue;
            while (*digit) number = number * 10 + *digit++ - '0';
            if (visit) visit(number);
            count++;
        }
    close(folder);
    return count;
}

/* Record who sent the signal. This is done at once, as a `kill` command is gone a moment later.
 * Only the sender's name is recorded, because a command line may hold secrets. */
static void note_sender(siginfo_t *info) {
    char path[40];
    /* For any other code, as for a timer's signal, that field holds something else. */
    if (info->si_code != SI_USER && info->si_code != SI_TKILL && info->si_code != SI_QUEUE) return;
    section("sender");
    field("sender", info->si_pid);
    field("receiver", getpid());
    strcpy(append_number(stpcpy(path, "/proc/"), info->si_pid, 10), "/comm");
    copy_file("sender_name", path);
}

/* Record the use of descriptors and /dev/shm. The death frees both, so it cannot be measured afterwards. */
static void note_use(void) {
    struct statfs shm;
    field("open_files", each_entry("/proc/self/fd", NULL));
    if (statfs("/dev/shm", &shm)) return;
    field("dev_shm_size_bytes", shm.f_blocks * shm.f_bsize);
    field("dev_shm_free_bytes", shm.f_bavail * shm.f_bsize);
}

static void set_handler(int number, void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};
    sigaction(number, &action, NULL);
}

static void change_mask(int how, int number) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    pthread_sigmask(how, &set, NULL);
}

static _Unwind_Reason_Code note_frame(struct _Unwind_Context *context, void *unused) {
    int by_signal = 0;
    frames[depth] = _Unwind_GetIPInfo(context, &by_signal);
    interrupted[depth] = by_signal;
    return frames[depth] && ++depth < MOST_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

#if defined(__x86_64__)
#define PC(context) (context)->uc_mcontext.gregs[REG_RIP]
#define SP(context) (context)->uc_mcontext.gregs[REG_RSP]
#define RETURN_TO_CALLER(context) (PC(context) = *(greg_t *)SP(context) - 1, SP(context) += 8)
#elif defined(__aarch64__)
#define PC(context) (context)->uc_mcontext.pc
#define SP(context) (context)->uc_mcontext.sp
#define RETURN_TO_CALLER(context) (PC(context) = (context)->uc_mcontext.regs[30] - 1)
#endif

static void unwind(int number, siginfo_t *info, ucontext_t *context, int crashing) {
    depth = 0;
#ifdef PC
    uint64_t pc = PC(context), sp = SP(context);
    field("pc", pc);
    field("sp", sp);
    /* After a call through a bad pointer there is no code to unwind from, but the caller is known. */
    if (number == SIGSEGV && info->si_code > 0 && pc == (uintptr_t)info->si_addr) ATTEMPT(RETURN_TO_CALLER(context));
#endif
    if (crashing) ATTEMPT(_Unwind_Backtrace(note_frame, NULL));
    else _Unwind_Backtrace(note_frame, NULL);
#ifdef PC
    PC(context) = pc;
    SP(context) = sp;
#endif
}

static void dump_python(void) {
    struct sigaction action;
    sigaction(S.python_signal, NULL, &action);
    /* faulthandler has let go of the signal if the interpreter is shutting down. */
    if (action.sa_handler == SIG_DFL) return;
    change_mask(SIG_UNBLOCK, S.python_signal);
    raise(S.python_signal);
}

/* Write the report, and return a signature that is the same for every crash with this stack.
 * It uses the low 12 bits of each address, which address randomisation does not change. */
static uint64_t write_report(int number, siginfo_t *info, ucontext_t *context, int crashing) {
    volatile uint64_t signature = number;
    unsigned cpu = 0;
    section("start");
    field("signal", number);
    field("code", (unsigned)info->si_code);
    field("pid", getpid());
    field("thread", thread_id());
    if (!syscall(SYS_getcpu, &cpu, NULL, NULL)) field("cpu", cpu);
    if (info->si_code > 0) field("address", (uintptr_t)info->si_addr);
    else field("sender", info->si_pid);
#if defined(__x86_64__)
    /* A faulthandler enabled after us raises the signal anew, but the page fault is still on record. */
    if (context->uc_mcontext.gregs[REG_TRAPNO] == 14) field("last_fault", context->uc_mcontext.gregs[REG_CR2]);
#endif
    note_use();
    field("loading_thread", (unsigned)S.loading_thread);
    field("position", (unsigned)S.position);
    field("batch", (unsigned)S.batch);
    unwind(number, info, context, crashing);
    /* The signature stops at the interpreter's frames, which change as it specialises its bytecode. */
    for (int i = 0; i < depth && i < 24 && (interrupted[i] || frames[i] - python_start >= python_size); i++)
        signature = signature * 1000003 + (frames[i] & 0xfff);
    field("signature", signature |= 1);
    section("frames");
    for (int i = 0; i < depth; i++) field(interrupted[i] ? "at" : "after", frames[i]);
    if (crashing && S.explain) {
        section("damage");
        ATTEMPT(S.explain(number == SIGSEGV && info->si_code > 0 ? info->si_addr : NULL, field));
    }
    if (crashing) note_sender(info);
    if (number == SIGILL && info->si_code > 0) {
        section("instruction");
        put_bytes(S.report, info->si_addr, 8); /* Unreadable memory makes write() fail, not us. */
    }
    section("context");
    put_bytes(S.report, S.context, strnlen(S.context, sizeof S.context));
    section("keys");
    put_bytes(S.report, S.keys, strnlen(S.keys, sizeof S.keys));
    if (S.loading_thread) {
        section("random");
        put_bytes(S.report, S.random, sizeof S.random);
    }
    copy_file("maps", "/proc/self/maps"); /* Nobody else can read them if the process is not dumpable. */
    copy_file("status", "/proc/self/status");
    copy_file("limits", "/proc/self/limits");
    section("message");
    if (number == SIGABRT && abort_message)
        ATTEMPT(if (*abort_message) put_bytes(S.report, (*abort_message)->text, strnlen((*abort_message)->text, 2000)));
    section("python");
    if (crashing) ATTEMPT(dump_python());
    else dump_python();
    section("end");
    return signature;
}

/* Return whether this crash needs a snapshot, because no other worker has had one with the same signature. */
static int is_first_of_its_kind(uint64_t signature) {
    uint64_t known[MOST_KNOWN] = {0};
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    if (!is_worker()) return 1;
    if (pread(S.report, known, sizeof known, KNOWN_OFFSET) < 0 || known[MOST_KNOWN - 1]) return 0;
    for (int i = 0; i < MOST_KNOWN; i++)
        if (known[i] == signature) return 0;
    /* When all workers crash at once, one snapshot will do. The name is only a lock, held until we die. */
    char *end = append_number(stpcpy(name.sun_path + 1, "rollcage-"), signature ^ (uint64_t)S.family << 32, 16);
    int lock = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return !bind(lock, (struct sockaddr *)&name, end - (char *)&name) || errno != EADDRINUSE;
}

/* Native code seldom opens with O_CLOEXEC, so the inspector would inherit a leak of descriptors, and not start. */
static void keep_from_inspector(int fd) { if (fd > 2) fcntl(fd, F_SETFD, FD_CLOEXEC); }

/* Run the inspector, wait for it, and return whether it did its work. */
static int inspect(void) {
    int status = 0;
    pid_t child;
    if (!S.inspector[0]) return 0;
    prctl(PR_SET_PTRACER, getpid()); /* Under Yama this lets our descendants attach. */
    set_handler(SIGCHLD, SIG_DFL);
    if (!(child = vfork())) { /* fork would run the process's fork handlers and take malloc's locks. */
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(S.report, 0);
        close(3); /* This frees a descriptor for the listing. */
        each_entry("/proc/self/fd", keep_from_inspector);
        execve(S.inspector[0], S.inspector, environ);
        _exit(127);
    }
    if (child < 0) return 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    return status == 0;
}

static void ask_for_core(void) {
    char folder[sizeof S.core_folder + 24];
    struct rlimit limit;
    append_number(stpcpy(folder, S.core_folder), getpid(), 10);
    mkdir(folder, 0700);
    if (chdir(folder)) return; /* Otherwise the core would land in the job's own directory. */
    getrlimit(RLIMIT_CORE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_CORE, &limit);
}

static void park(int unused) { for (;;) pause(); }

/* Pause another thread. If it ran on, it could end the process with status 0 during the snapshot. */
static void park_other(int thread) { if (thread != owner) syscall(SYS_tgkill, getpid(), thread, PARK_SIGNAL); }

/* End the process now, by the signal that it first crashed with. */
static void give_up(int unused) {
    set_handler(first.si_signo, SIG_DFL);
    change_mask(SIG_UNBLOCK, first.si_signo);
    raise(first.si_signo);
    /* A container's first process is immune to any signal but a real fault, to which abort() resorts as well. */
    set_handler(SIGSEGV, SIG_DFL);
    *(volatile int *)NULL = 0;
}

/* Return whether leaving the handler brings the signal again, and forces it on a container's first process. */
static int faults_again(const siginfo_t *info) {
    return info->si_code > 0 && info->si_signo != SIGTRAP && info->si_signo != SIGSYS;
}

static void open_report(void) {
    if (is_worker()) {
        int64_t yes = 1;
        if (pwrite(S.report, &yes, sizeof yes, CRASHING_OFFSET) < 0) return;
    } else {
        close(S.report);
    }
    /* A process that has run out of descriptors must still be reported. It needs its input no more. */
    int spare = open("/dev/null", O_RDONLY | O_CLOEXEC), second = dup(spare);
    close(second < 0 ? 0 : second);
    if (spare >= 0) close(spare);
    if (!is_worker()) {
        int fd = (int)syscall(SYS_memfd_create, "rollcage-report", 0);
        if (fd == S.report) return;
        /* If the limit has been lowered beneath that number, only faulthandler's part is lost. */
        if (dup2(fd, S.report) < 0) S.report = fd;
        else close(fd);
    }
}

static void capture(int number, siginfo_t *info, ucontext_t *context) {
    /* During the capture, the main thread must not run on to a clean exit, nor a launcher's SIGTERM end us. */
    set_handler(SIGTERM, SIG_IGN);
    set_handler(SIGINT, SIG_IGN);
    set_handler(SIGHUP, SIG_IGN);
    set_handler(SIGPIPE, SIG_IGN);
    set_handler(PARK_SIGNAL, park);
    if (owner != getpid()) syscall(SYS_tgkill, getpid(), getpid(), PARK_SIGNAL);
    set_handler(SIGALRM, give_up);
    change_mask(SIG_UNBLOCK, SIGALRM);
    alarm(S.hold_seconds);
    open_report();
    uint64_t signature = write_report(number, info, context, 1);
    each_entry("/proc/self/task", park_other); /* Earlier, a thread might have held a lock that the unwinder needs. */
    if (!is_first_of_its_kind(signature)) {
        section("repeat");
        /* With `ulimit -c unlimited`, a worker that is replaced a thousand times would fill the disk with cores. */
        prctl(PR_SET_DUMPABLE, 0);
        return;
    }
    int core_wanted = S.core_folder[0] && prctl(PR_GET_DUMPABLE) > 0; /* The kernel writes none otherwise. */
    if (core_wanted) section("core_wanted");
    if (!is_worker()) section("own_incident");
    if (!inspect() && !is_worker()) {
        dup2(2, S.report);
        put("rollcage: this process crashed, and its inspector could not run. Its Python stacks:\n");
        ATTEMPT(dump_python());
    }
    if (core_wanted) ask_for_core();
}

static void on_crash(int number, siginfo_t *info, void *context) {
    int self = thread_id();
    if (__sync_bool_compare_and_swap(&owner, 0, self)) {
        first = *info;
        capture(number, info, context);
        finished = 1;
        /* The handler that was there before us still gets its turn. */
        sigaction(number, &previous[number], NULL);
        if (previous[number].sa_handler == SIG_DFL) {
            alarm(0); /* A large core takes its time. */
            if (getpid() == 1 && !faults_again(info)) give_up(0);
        }
    } else if (owner != self) {
        park(0);
    } else if (guarded) {
        siglongjmp(escape, 1);
    } else if (finished && number == first.si_signo) { /* That handler has passed it back to us. */
        set_handler(number, SIG_DFL);
    } else {
        give_up(0);
    }
    /* The signal is blocked until we return, so that a core shows the fault itself, with its own siginfo. */
    change_mask(SIG_BLOCK, number);
    if (syscall(SYS_rt_tgsigqueueinfo, getpid(), self, number, &first)) raise(number);
}

static void on_request(int number, siginfo_t *info, void *context) {
    if (owner) return;
    if (info->si_code != SI_QUEUE || info->si_pid != report_reader) { /* Nobody would kill us after a report. */
        if (is_worker()) note_sender(info);
        set_handler(number, SIG_DFL);
        raise(number);
        return;
    }
    write_report(number, info, context, 0);
    park(0); /* Returning would interrupt the call that hangs, and the snapshot would show what came next. */
}

static void on_termination(int number, siginfo_t *info, void *context) {
    int interrupted_errno = errno; /* The next handler may let the process go on. */
    if (is_worker()) {
        note_sender(info);
        section("python"); /* faulthandler gets the signal next, and fills this section. */
    }
    sigaction(number, &previous[number], NULL);
    raise(number);
    errno = interrupted_errno;
}

static void free_stack(void *memory) {
    stack_t none = {.ss_flags = SS_DISABLE};
    sigaltstack(&none, NULL);
    munmap(memory, STACK_SIZE);
}

static int find_python(struct dl_phdr_info *object, size_t size, void *function) {
    for (int i = 0; i < object->dlpi_phnum; i++) {
        python_start = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
        python_size = object->dlpi_phdr[i].p_memsz;
        if (object->dlpi_phdr[i].p_type == PT_LOAD && (uintptr_t)function - python_start < python_size) return 1;
    }
    return python_size = 0;
}

__attribute__((constructor)) static void prepare(void) {
    abort_message = dlsym(RTLD_DEFAULT, "__abort_msg"); /* It is private to glibc, so it may be missing. */
    dl_iterate_phdr(find_python, dlsym(RTLD_DEFAULT, "_PyEval_EvalFrameDefault"));
    pthread_key_create(&stack_key, free_stack);
    _Unwind_Backtrace(note_frame, NULL); /* Its first run initialises tables. */
}

/* Give the calling thread a second stack, on which the handler can run when the first has overflowed. */
void rollcage_cover_thread(void) {
    stack_t stack = {.ss_sp = pthread_getspecific(stack_key), .ss_size = STACK_SIZE};
    if (!stack.ss_sp) stack.ss_sp = mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack.ss_sp == MAP_FAILED) return;
    pthread_setspecific(stack_key, stack.ss_sp);
    sigaltstack(&stack, NULL);
}

/* Return the file whose code handles this signal: NULL if that is us, "" if nobody does, "?" if unknown. */
const char *rollcage_handled_by(int number) {
    struct sigaction action;
    Dl_info where;
    sigaction(number, NULL, &action);
    if (action.sa_sigaction == on_crash) return NULL;
    if (action.sa_handler == SIG_DFL) return "";
    return dladdr((void *)action.sa_handler, &where) && where.dli_fname ? where.dli_fname : "?";
}

void rollcage_catch(int number) {
    struct sigaction action = {.sa_sigaction = on_crash, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
    sigaction(number, &action, &previous[number]);
}

/* When this signal comes, note who sent it, and pass it on. */
void rollcage_note_sender_of(int number) {
    struct sigaction action = {.sa_sigaction = on_termination, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(number, &action, &previous[number]);
}

/* When `reader` sends this signal by sigqueue, write a report and wait to be killed.
 * The reader and its descendants may attach to this process with ptrace. */
void rollcage_report_on(int number, int reader) {
    struct sigaction action = {.sa_sigaction = on_request, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    report_reader = reader;
    sigaction(number, &action, NULL);
    prctl(PR_SET_PTRACER, reader);
}
