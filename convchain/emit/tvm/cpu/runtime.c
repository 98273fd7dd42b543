/* The thread pool and the entry points of a CPU module. All that computes is generated: see generated.h. */
#define _GNU_SOURCE
#include "generated.h"

#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#ifndef SYSTEM_ROOT /* tests put another machine's files there */
#define SYSTEM_ROOT ""
#endif

enum {
    MAX_THREADS = 1024,
    MAX_PIECES = 8,            /* of one thread's share */
    YIELD_NANOSECONDS = 20000, /* an idle thread then offers its core to others */
    SPIN_NANOSECONDS = 300000, /* and then sleeps */
    CACHE_LINES = 128,         /* bytes in two, which processors fetch together */
    ALIGNMENT = 256,
    HUGE_PAGE = 2 << 20,
    MAX_PHOTO = 1 << 24, /* pixels along a side, beyond which a float cannot tell them apart */
    MAX_INPUT = 1 << 16, /* the same for the input that it is fitted to */
    PHOTO_FIELDS = 6,
    TEXT = 4096,
};
static const int64_t MAX_BYTES = (int64_t)1 << 40; /* of a tensor */
static const convchain_program *const program = &convchain_generated;
static const convchain_model *const model = &convchain_generated.model;

/* A thread's place in the pool. The first is the caller's. */
typedef struct {
    _Alignas(CACHE_LINES) atomic_int left; /* pieces of its share that nobody has taken */
    atomic_bool asleep;
    sem_t bell; /* unlike a condition variable, it never makes the ringer wait for a preempted thread */
    pthread_t thread;
    convchain_context *context;
} seat;

typedef struct {
    char *mapping, *start;
    int64_t bytes;
} memory;

struct convchain_context {
    _Atomic pid_t user; /* the process that is in a call, or 0 */
    pid_t owner;        /* the process whose threads these are */
    int threads, seated;
    memory workspace, photo_memory;
    char *scratch;
    double *clock;
    convchain_viewer *viewer;
    /* The job. It stays as it is while any of its pieces is unfinished. */
    int64_t kernel, phase;
    int pieces; /* in each share */
    const int64_t *arguments;
    atomic_bool closing;
    _Alignas(CACHE_LINES) atomic_int unfinished;
    seat seats[];
};

/* How many threads the system allows. system/processor.py has the same rule. */

/* NaN if the file is missing. strtod stands for strtol and scanf, whose new names older C libraries lack. */
static double number_in(const char *folder, const char *name, int index) {
    char text[TEXT], *next = text;
    FILE *file = snprintf(text, TEXT, SYSTEM_ROOT "%s/%s", folder, name) < TEXT ? fopen(text, "re") : NULL;
    double number = NAN;
    for (bool has_text = file && fgets(text, TEXT, file); has_text && index >= 0; index--) number = strtod(next, &next);
    if (file) (void)fclose(file);
    return number;
}

/* The least quota of this process's cgroups and of those above them, in either version. */
static int within_quota(int cores) {
    char line[TEXT], folder[2 * TEXT];
    FILE *groups = fopen(SYSTEM_ROOT "/proc/self/cgroup", "re");
    while (groups && fgets(line, TEXT, groups)) {
        char *path = strchr(line, '/');
        bool is_unified = strstr(line, "::/"), is_cpu = strstr(line, "cpu,") || strstr(line, "cpu:");
        if (!path || !(is_unified || is_cpu)) continue;
        for (char *end = strchr(path, '\n'); end; end = strrchr(path, '/')) {
            *end = 0;
            (void)snprintf(folder, sizeof folder, "/sys/fs/cgroup%s%s", is_unified ? "" : "/cpu", path);
            double quota = number_in(folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
            double period = number_in(folder, is_unified ? "cpu.max" : "cpu.cfs_period_us", is_unified);
            if (quota > 0 && quota < cores * period) cores = (int)ceil(quota / period);
        }
    }
    if (groups) (void)fclose(groups);
    return cores;
}

static int physical_cores(void) {
#ifdef __linux__
    cpu_set_t usable, cores;
    CPU_ZERO(&cores);
    if (sched_getaffinity(0, sizeof usable, &usable) == 0) {
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            if (!CPU_ISSET(cpu, &usable)) continue;
            char folder[TEXT];
            (void)snprintf(folder, TEXT, "/sys/devices/system/cpu/cpu%d/topology", cpu);
            double first_sibling = number_in(folder, "thread_siblings_list", 0);
            CPU_SET(first_sibling < cpu ? (int)first_sibling : cpu, &cores);
        }
        return CPU_COUNT(&cores);
    }
#endif
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

static int default_threads(void) {
    const char *setting = getenv("TVM_NUM_THREADS");
    double wanted = setting && strspn(setting, "0123456789") == strlen(setting) ? strtod(setting, NULL) : 0;
    if (wanted < 1) wanted = within_quota(physical_cores());
    return wanted < 1 ? 1 : wanted > MAX_THREADS ? MAX_THREADS : (int)wanted;
}

/* The pool. Each thread has a share of a job, the same in each layer, so that its inputs are in its own cache. A share
 * is cut into pieces, and a thread that has finished its own takes those of the others. */

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return ((int64_t)now.tv_sec * 1000000000) + now.tv_nsec;
}

static bool has_work(seat *me) { return me->left > 0 || me->context->closing; }

static bool has_finished(seat *me) { return me->context->unfinished == 0; }

/* It spins again after each sleep, since a thread that wakes too late for one layer is in time for the next. */
static void wait_until(bool (*is_due)(seat *), seat *me) {
    for (int64_t start = nanoseconds(); !is_due(me);) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        int64_t waited = nanoseconds() - start;
        /* The caller never yields, since another program would keep its core for a whole time slice. */
        if (waited > YIELD_NANOSECONDS && me != me->context->seats) sched_yield();
        if (waited < SPIN_NANOSECONDS) continue;
        me->asleep = true;
        if (!is_due(me)) sem_wait(&me->bell);
        me->asleep = false;
        start = nanoseconds();
    }
}

static void wake(seat *other) {
    if (other->asleep && atomic_exchange(&other->asleep, false)) sem_post(&other->bell);
}

/* A thread may come late, so it reads the job only once it holds a piece of it. */
static void take_pieces(convchain_context *c, int me) {
    for (int turn = 0; turn < c->threads; turn++) {
        int share = (me + turn) % c->threads, done = 0;
        for (int left = c->seats[share].left; left > 0;) {
            if (!atomic_compare_exchange_weak(&c->seats[share].left, &left, left - 1)) continue;
            program->kernel(c->kernel, c->arguments, c->scratch + (me * program->scratch_bytes), c->phase,
                            ((share + 1) * c->pieces) - left, (int64_t)c->threads * c->pieces, c->threads);
            done++;
            left--;
        }
        if (done && atomic_fetch_sub(&c->unfinished, done) == done) {
            wake(c->seats);
            return;
        }
    }
}

static void *serve(void *place) {
    seat *me = place;
#ifdef __linux__
    /* On a busy machine it then waits for its turn, and does not push the caller aside each time that it wakes. */
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
#endif
    for (wait_until(has_work, me); !me->context->closing; wait_until(has_work, me))
        take_pieces(me->context, (int)(me - me->context->seats));
    return NULL;
}

/* If the system refuses a thread, the others do its share. */
static void start_threads(convchain_context *c) {
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers); /* the program's signals are for its own threads */
    for (int n = 0; n < c->threads; n++) c->seats[n] = (seat){.context = c};
    for (seat *next = c->seats; c->seated < c->threads; next++, c->seated++) {
        if (sem_init(&next->bell, 0, 0) || (c->seated && pthread_create(&next->thread, NULL, serve, next))) break;
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
}

/* The network calls this for each kernel. `pieces` is how many its work is worth, or 0 if it is not worth sharing. */
int convchain_spread(convchain_context *c, int64_t kernel, const int64_t *arguments, int64_t phases, int64_t pieces) {
    bool is_shared = pieces > 0 && c->threads > 1;
    if (is_shared && !c->seated) start_threads(c);
    for (int64_t phase = 0; phase < phases; phase++) {
        if (!is_shared || c->seated < 2) {
            program->kernel(kernel, arguments, c->scratch, phase, 0, 1, 1);
            continue;
        }
        c->kernel = kernel;
        c->arguments = arguments;
        c->phase = phase;
        c->pieces = pieces / c->threads < MAX_PIECES ? (int)(pieces / c->threads) + 1 : MAX_PIECES;
        c->unfinished = c->threads * c->pieces;
        for (int n = 0; n < c->threads; n++) atomic_store_explicit(&c->seats[n].left, c->pieces, memory_order_release);
        atomic_thread_fence(memory_order_seq_cst); /* a thread now either sees its share, or is seen to be asleep */
        for (int n = 1; n < c->seated; n++) wake(&c->seats[n]);
        take_pieces(c, 0);
        wait_until(has_finished, c->seats);
    }
    if (c->clock) *++c->clock = (double)nanoseconds() * 1e-9;
    return 0;
}

/* Memory. It is mapped, and not allocated, so that the system gets it back at once. */

static void release(memory *m) {
    if (m->mapping) munmap(m->mapping, m->bytes + HUGE_PAGE);
    *m = (memory){0};
}

/* It keeps the most that was asked for, but not its contents. */
static bool reserve(memory *m, int64_t bytes) {
    if (m->mapping && bytes <= m->bytes) return true;
    release(m);
    char *mapping = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return false;
    *m = (memory){mapping, mapping + (-(uintptr_t)mapping % HUGE_PAGE), bytes};
#ifdef MADV_HUGEPAGE /* layers on large maps gain a sixth */
    if (bytes >= HUGE_PAGE) madvise(mapping, bytes + HUGE_PAGE, MADV_HUGEPAGE);
#endif
    return true;
}

static int64_t aligned(int64_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

/* Contexts. */

int convchain_version(void) { return CONVCHAIN_VERSION; }

const convchain_model *convchain_describe(void) { return model; }

const char *convchain_message(convchain_status status) {
    static const char *const general[CONVCHAIN_CANNOT_CLASSIFY + 1] = {
        [CONVCHAIN_OK] = "There is no error.",
        [CONVCHAIN_BAD_ARGUMENT] = "An argument is null or out of range. Threads may be from 0 to 1024.",
        [CONVCHAIN_OUT_OF_MEMORY] = "There is not enough memory. Try a smaller size or batch.",
        [CONVCHAIN_BUSY] = "Another thread is using this context. Open one for each thread.",
        [CONVCHAIN_BAD_PHOTO] = "The photo has no pixels, or a size, stride or format that the model cannot take.",
    };
    if ((unsigned)status > CONVCHAIN_CANNOT_CLASSIFY) return "This is no status of convchain's.";
    return general[status] ? general[status] : program->messages[status];
}

convchain_status convchain_open(int threads, convchain_context **context) {
    if (context) *context = NULL;
    if (!context || threads < 0 || threads > MAX_THREADS) return CONVCHAIN_BAD_ARGUMENT;
    if (!program->runs_here()) return CONVCHAIN_WRONG_PROCESSOR;
    if (!threads) threads = default_threads();
    *context = aligned_alloc(CACHE_LINES, sizeof **context + (threads * sizeof(seat)));
    if (!*context) return CONVCHAIN_OUT_OF_MEMORY;
    **context = (convchain_context){.threads = threads};
    return CONVCHAIN_OK;
}

/* A forked child has none of its parent's threads, not even one that was in a call. It starts its own. */
static convchain_status enter(convchain_context *c) {
    pid_t me = getpid();
    if (!c) return CONVCHAIN_BAD_ARGUMENT;
    pid_t user = atomic_exchange(&c->user, me);
    if (user == me) return CONVCHAIN_BUSY;
    if (user) c->workspace = c->photo_memory = (memory){0}; /* that call may have been replacing them */
    if (c->owner != me) c->seated = 0;
    c->owner = me;
    c->clock = NULL;
    c->viewer = NULL;
    return CONVCHAIN_OK;
}

static convchain_status leave(convchain_context *c, convchain_status status) {
    c->user = 0;
    return status;
}

void convchain_close(convchain_context *context) {
    if (enter(context)) return;
    context->closing = true;
    for (int n = 1; n < context->seated; n++) wake(&context->seats[n]);
    for (int n = 1; n < context->seated; n++) pthread_join(context->seats[n].thread, NULL);
    for (int n = 0; n < context->seated; n++) sem_destroy(&context->seats[n].bell);
    release(&context->workspace);
    release(&context->photo_memory);
    free(context);
}

/* Tensors. They are numbered with the inputs first, as they lie in the model's table. */

static int tensor_count(void) { return model->input_count + model->output_count; }

/* Stores the extents of all tensors, and each one's size in bytes. Returns that of the workspace, or -1. */
static int64_t measure(const int64_t *sizes, int64_t *extents, int64_t *bytes) {
    for (int n = 0; n < model->size_count; n++)
        if (sizes[n] < 0 || sizes[n] > MAX_BYTES) return -1;
    int64_t workspace;
    program->measure(sizes, extents, &workspace);
    for (int n = 0; n < tensor_count(); n++) {
        bytes[n] = model->inputs[n].item_size;
        for (int axis = 0; axis < model->inputs[n].rank; axis++)
            if (__builtin_mul_overflow(bytes[n], *extents++, &bytes[n]) || bytes[n] > MAX_BYTES) return -1;
    }
    return workspace;
}

convchain_status convchain_shape(const convchain_tensor *tensor, const int64_t *sizes, int64_t *shape) {
    int64_t extents[program->extent_count + 1], bytes[tensor_count()];
    if (!program->runs_here()) return CONVCHAIN_WRONG_PROCESSOR;
    if (measure(sizes ? sizes : model->default_sizes, extents, bytes) < 0) return CONVCHAIN_BAD_SIZE;
    for (int n = 0, first = 0; shape && n < tensor_count(); first += model->inputs[n++].rank) {
        if (tensor != &model->inputs[n]) continue;
        memcpy(shape, extents + first, tensor->rank * sizeof *shape);
        return CONVCHAIN_OK;
    }
    return CONVCHAIN_BAD_ARGUMENT;
}

static bool holds(const convchain_buffer *buffer, int64_t bytes, int item_size) {
    return !bytes || (buffer->data && buffer->bytes >= (size_t)bytes && (uintptr_t)buffer->data % item_size == 0);
}

static convchain_status run(convchain_context *c, const int64_t *sizes, const convchain_buffer *inputs,
                            const convchain_buffer *outputs) {
    int first_output = model->input_count;
    int64_t extents[program->extent_count + 1], bytes[tensor_count()];
    if ((first_output && !inputs) || !outputs) return CONVCHAIN_BAD_ARGUMENT;
    if (!sizes) sizes = model->default_sizes;
    int64_t workspace = measure(sizes, extents, bytes);
    if (workspace < 0) return CONVCHAIN_BAD_SIZE;
    for (int n = 0; n < tensor_count(); n++) {
        const convchain_buffer *buffer = n < first_output ? &inputs[n] : &outputs[n - first_output];
        /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): it cannot see that the model never changes */
        if (!holds(buffer, bytes[n], model->inputs[n].item_size)) return CONVCHAIN_BAD_BUFFER;
    }
    if (!reserve(&c->workspace, workspace + (c->threads * program->scratch_bytes))) return CONVCHAIN_OUT_OF_MEMORY;
    c->scratch = c->workspace.start + workspace;
    if (c->clock) *c->clock = (double)nanoseconds() * 1e-9;
    program->network(c, sizes, inputs, outputs, program->weights, c->workspace.start, c->viewer != NULL);
    return CONVCHAIN_OK;
}

/* This and the next are for `Runner`, which calls them in stored modules too.
 * The clock gets the seconds at the start and after each kernel, and the viewer each layer's result. */
EXPORTED convchain_status convchain_run_observed(convchain_context *context, const int64_t *sizes,
                                                 const convchain_buffer *inputs, const convchain_buffer *outputs,
                                                 double *clock, convchain_viewer *viewer) {
    convchain_status status = enter(context);
    if (status) return status;
    context->clock = clock;
    context->viewer = viewer;
    return leave(context, run(context, sizes, inputs, outputs));
}

EXPORTED const char *convchain_kernel_labels(void) { return program->labels; }

int convchain_show(convchain_context *c, const char *layer, const char *dtype, const void *data, int rank,
                   const int64_t *layout) {
    c->viewer(layer, dtype, data, rank, layout);
    return 0;
}

convchain_status convchain_run(convchain_context *context, const int64_t *sizes, const convchain_buffer *inputs,
                               const convchain_buffer *outputs) {
    return convchain_run_observed(context, sizes, inputs, outputs, NULL, NULL);
}

/* Photos. */

/* Stores the pixels' address, the width, the height, the stride, the bytes of a pixel, and whether blue comes first. */
static bool lay_out(const convchain_photo *photo, int64_t *layout) {
    static const int steps[] = {
        [CONVCHAIN_RGB] = 3, [CONVCHAIN_BGR] = 3, [CONVCHAIN_RGBA] = 4, [CONVCHAIN_BGRA] = 4, [CONVCHAIN_GREY] = 1};
    if (!photo || !photo->pixels || (unsigned)photo->format > CONVCHAIN_GREY) return false;
    if (photo->width < 1 || photo->width > MAX_PHOTO || photo->height < 1 || photo->height > MAX_PHOTO) return false;
    int64_t step = steps[photo->format], row = photo->width * step, stride = photo->stride ? photo->stride : row;
    bool is_bgr = photo->format == CONVCHAIN_BGR || photo->format == CONVCHAIN_BGRA;
    int64_t fields[PHOTO_FIELDS] = {(intptr_t)photo->pixels, photo->width, photo->height, stride, step, is_bgr};
    memcpy(layout, fields, sizeof fields);
    return (stride >= row || stride <= -row) && (program->channels < 4 || step == 4);
}

static bool has_valid_thresholds(const convchain_options *o) {
    const convchain_options *own = &program->limits;
    if (o->max_det < 1 || o->conf > 1) return false;
    if (program->has_nms) return o->conf >= own->conf && o->iou == own->iou && o->max_det <= own->max_det;
    return o->conf >= 0 && o->iou >= 0 && o->iou <= 1;
}

typedef enum { PREPARE, DETECT, CLASSIFY } task;

/* `result` is the sample's buffer, or else has room for `*count` findings. */
static convchain_status take_photo(convchain_context *c, task task, const convchain_photo *photo,
                                   const convchain_options *options, void *result, int *count) {
    int tensors = tensor_count();
    int64_t layout[PHOTO_FIELDS], sizes[model->size_count + 1], extents[program->extent_count], bytes[tensors];
    if (!lay_out(photo, layout)) return CONVCHAIN_BAD_PHOTO;
    if (!result || (unsigned)options->fit > CONVCHAIN_LETTERBOX) return CONVCHAIN_BAD_ARGUMENT;
    if ((unsigned)options->width > MAX_INPUT || (unsigned)options->height > MAX_INPUT) return CONVCHAIN_BAD_SIZE;
    int64_t scratch_bytes;
    program->measure_photo(layout, options->fit, options->width, options->height, sizes, &scratch_bytes);
    if (scratch_bytes < 0 || measure(sizes, extents, bytes) < 0) return CONVCHAIN_BAD_SIZE;

    int64_t starts[tensors], end = 0, sample_bytes = bytes[0] / extents[0];
    for (int n = 0; n < tensors; end += aligned(bytes[n++])) starts[n] = end;
    if (!reserve(&c->photo_memory, end + scratch_bytes)) return CONVCHAIN_OUT_OF_MEMORY;
    char *input = c->photo_memory.start, *image_info = input + aligned(bytes[0]), *scratch = input + end;
    if (task == PREPARE && !holds(result, sample_bytes, model->inputs->item_size)) return CONVCHAIN_BAD_BUFFER;

    float placement[6];
    void *sample = task == PREPARE ? ((convchain_buffer *)result)->data : input;
    program->fit(sizes, layout, options->fit, program->weights, scratch, sample, image_info, placement);
    if (task == PREPARE) return CONVCHAIN_OK;
    for (int64_t n = 1; n < extents[0]; n++) memcpy(input + (n * sample_bytes), input, sample_bytes);

    convchain_buffer buffers[tensors], *outputs = buffers + model->input_count;
    for (int n = 0; n < tensors; n++) buffers[n] = (convchain_buffer){input + starts[n], bytes[n]};
    convchain_status status = run(c, sizes, buffers, outputs);
    if (status) return status;
    if (task == CLASSIFY) program->classify(outputs, program->weights, scratch, count, result);
    if (task == DETECT) program->detect(sizes, outputs, placement, options->conf, options->iou, scratch, count, result);
    return CONVCHAIN_OK;
}

static convchain_status find(convchain_context *c, task task, const convchain_photo *photo,
                             const convchain_options *options, void *result, int capacity, int *count) {
    if (!count) return CONVCHAIN_BAD_ARGUMENT;
    *count = 0;
    if (!options) options = &model->options;
    if (task == DETECT && !program->detect) return CONVCHAIN_CANNOT_DETECT;
    if (task == CLASSIFY && !program->classify) return CONVCHAIN_CANNOT_CLASSIFY;
    if (!program->fit) return CONVCHAIN_CANNOT_PREPARE;
    if (task == DETECT && !has_valid_thresholds(options)) return CONVCHAIN_BAD_THRESHOLD;
    if (task == DETECT && capacity > options->max_det) capacity = options->max_det;
    convchain_status status = capacity < 1 ? CONVCHAIN_BAD_ARGUMENT : enter(c);
    if (status) return status;
    status = take_photo(c, task, photo, options, result, &capacity);
    if (!status) *count = capacity;
    return leave(c, status);
}

convchain_status convchain_detect(convchain_context *context, const convchain_photo *photo,
                                  const convchain_options *options, convchain_detection *found, int capacity,
                                  int *count) {
    return find(context, DETECT, photo, options, found, capacity, count);
}

convchain_status convchain_classify(convchain_context *context, const convchain_photo *photo,
                                    const convchain_options *options, convchain_prediction *found, int capacity,
                                    int *count) {
    return find(context, CLASSIFY, photo, options, found, capacity, count);
}

convchain_status convchain_prepare(convchain_context *context, const convchain_photo *photo,
                                   const convchain_options *options, const convchain_buffer *sample) {
    return find(context, PREPARE, photo, options, (void *)sample, 1, &(int){0});
}

EXPORTED const convchain_interface convchain_functions = {
    convchain_version, convchain_describe, convchain_message, convchain_open,  convchain_close,
    convchain_detect,  convchain_classify, convchain_prepare, convchain_shape, convchain_run,
};

/* Stock TVM. Its `main` brings no context, so each call borrows one. */

static _Atomic(convchain_context *) idle_contexts[MAX_THREADS];

convchain_status convchain_run_for_tvm(const int64_t *sizes, const convchain_buffer *inputs,
                                       const convchain_buffer *outputs) {
    convchain_context *c = NULL;
    for (int n = 0; n < MAX_THREADS && !c; n++) c = atomic_exchange(&idle_contexts[n], NULL);
    convchain_status status = c ? CONVCHAIN_OK : convchain_open(0, &c);
    if (!status) status = convchain_run(c, sizes, inputs, outputs);
    for (int n = 0; n < MAX_THREADS && c; n++) c = atomic_exchange(&idle_contexts[n], c);
    convchain_close(c);
    return status;
}

__attribute__((destructor)) static void close_idle_contexts(void) {
    for (int n = 0; n < MAX_THREADS; n++) convchain_close(atomic_exchange(&idle_contexts[n], NULL));
}

/* The one function of TVM's that generated code names. It is called only where TVM is loaded. */
void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    void (*tvms_own)(const char *, const char **, int32_t);
    *(void **)&tvms_own = dlsym(RTLD_DEFAULT, __func__);
    if (tvms_own) tvms_own(kind, parts, count);
}
