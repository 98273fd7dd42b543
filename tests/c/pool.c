/* runtime.c with a kernel of this file's own, which shows who ran each piece. The argument names a check. */
#define SYSTEM_ROOT "."
#include "runtime.c"

#include <sys/wait.h>

#include "check.h"

enum { THREADS = 4, PIECES = THREADS * MAX_PIECES, COUNTING = 0, STALLING = 1, CHAIN = 2000 };

/* These are plain, so that ThreadSanitizer sees where the pool fails to order its threads. */
static int64_t rounds[PIECES], round_now;
static atomic_int finished, stalls;
static pthread_t caller;

static int kernel(int64_t number, const int64_t *arguments, void *scratch, int64_t phase, int64_t piece, int64_t pieces,
                  int64_t threads) {
    CHECK(pieces % threads == 0 && piece >= 0 && piece < pieces);
    *(volatile int64_t *)scratch = piece;
    if (number == COUNTING) {
        CHECK(rounds[piece] <= round_now + phase && *arguments == round_now);
        rounds[piece] = round_now + phase + 1;
    } else if (pthread_equal(pthread_self(), caller) == *arguments && !atomic_exchange(&stalls, 1)) {
        while (finished < pieces - 1) usleep(100); /* which ends only if others take the rest of this one's share */
    } else {
        while (!stalls) usleep(100);
        finished++;
    }
    CHECK(*(volatile int64_t *)scratch == piece);
    return 0;
}

static bool anywhere(void) { return true; }

const convchain_program convchain_generated = {.scratch_bytes = ALIGNMENT, .runs_here = anywhere, .kernel = kernel};

static convchain_context *opened(int threads) {
    static _Alignas(ALIGNMENT) char scratch[THREADS * ALIGNMENT];
    convchain_context *c;
    CHECK(convchain_open(threads, &c) == CONVCHAIN_OK && enter(c) == CONVCHAIN_OK);
    c->scratch = scratch;
    return c;
}

static void each_piece_runs_once(void) {
    for (int threads = 2; threads <= THREADS; threads++) {
        convchain_context *c = opened(threads);
        for (int n = 0; n < CHAIN; n++, round_now += 2) {
            int each = 1 + (n % MAX_PIECES);
            if (n % 200 == 0) usleep(1000); /* so that the threads fall asleep */
            convchain_spread(c, COUNTING, &round_now, 2, (each * threads) - 1);
            for (int piece = 0; piece < PIECES; piece++)
                CHECK((rounds[piece] == round_now + 2) == (piece < each * threads));
        }
        leave(c, CONVCHAIN_OK);
        convchain_close(c);
    }
}

static void a_stalled_thread_holds_one_piece(void) {
    convchain_context *c = opened(THREADS);
    caller = pthread_self();
    for (int64_t is_caller = 0; is_caller < 2; is_caller++) {
        finished = stalls = 0;
        convchain_spread(c, STALLING, &is_caller, 1, PIECES);
        CHECK(finished == PIECES - 1);
    }
    leave(c, CONVCHAIN_OK);
    convchain_close(c);
}

/* The parent is in a call, and has just unmapped its workspace. In the child, something else lies at that address. */
static void a_call_keeps_its_context(void) {
    convchain_context *c = opened(THREADS);
    memory other = {0};
    CHECK(reserve(&other, 1));
    c->workspace = other;
    int status = 0;
    pid_t child = fork();
    convchain_close(c);
    other.start[0] = 1;
    if (!child) _exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0 && enter(c) == CONVCHAIN_BUSY);
    leave(c, CONVCHAIN_OK);
    convchain_close(c);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    if (strcmp(argv[1], "pieces") == 0)
        each_piece_runs_once();
    else if (strcmp(argv[1], "stall") == 0)
        a_stalled_thread_holds_one_piece();
    else if (strcmp(argv[1], "close") == 0)
        a_call_keeps_its_context();
    else if (strcmp(argv[1], "threads") == 0)
        printf("%d\n", default_threads());
    else
        printf("%d\n", within_quota(64));
    return 0;
}
