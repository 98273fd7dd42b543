/* Uses two modules in one program, rightly and wrongly: the shapes detector, and a dynamic classifier of 7 classes. */
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "check.h"
#include "convchain.h"

enum { WIDTH = 21, HEIGHT = 10, STRIDE = 70, CLASSES = 7, SCORES = 750, CALLERS = 3 };

static const convchain_interface *detector, *classifier;
static uint8_t pixels[HEIGHT * STRIDE];
static const convchain_photo photo = {pixels, WIDTH, HEIGHT, STRIDE, CONVCHAIN_BGR};
static convchain_detection found[CALLERS][SCORES];

static const convchain_interface *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    CHECK(library);
    const convchain_interface *module = dlsym(library, "convchain_functions");
    CHECK(module && module->version() == CONVCHAIN_VERSION);
    for (int status = -1; status < 20; status++) CHECK(strlen(module->message(status)) > 10);
    return module;
}

static void *detect_everything(void *caller) {
    convchain_context *c;
    convchain_options all = {.conf = 0, .iou = 1, .max_det = SCORES};
    int n = (int)(intptr_t)caller, count;
    CHECK(detector->open(1 + n, &c) == CONVCHAIN_OK);
    for (int round = 0; round < 2; round++)
        CHECK(detector->detect(c, &photo, &all, found[n], SCORES, &count) == CONVCHAIN_OK && count > 100);
    detector->close(c);
    return NULL;
}

static void contexts_are_independent(void) {
    pthread_t threads[CALLERS];
    for (intptr_t n = 0; n < CALLERS; n++) CHECK(pthread_create(&threads[n], NULL, detect_everything, (void *)n) == 0);
    for (int n = 0; n < CALLERS; n++) pthread_join(threads[n], NULL);
    for (int n = 1; n < CALLERS; n++) CHECK(memcmp(found[0], found[n], sizeof *found) == 0);
}

static void mistakes_give_their_codes(void) {
    convchain_context *c;
    convchain_detection one;
    int count;
    CHECK(detector->open(-1, &c) == CONVCHAIN_BAD_ARGUMENT && !c);
    CHECK(detector->open(1025, &c) == CONVCHAIN_BAD_ARGUMENT && detector->open(1, NULL) == CONVCHAIN_BAD_ARGUMENT);
    CHECK(detector->detect(c, &photo, NULL, &one, 1, &count) == CONVCHAIN_BAD_ARGUMENT);
    detector->close(c);
    CHECK(detector->open(0, &c) == CONVCHAIN_OK);
    CHECK(detector->detect(c, &photo, NULL, NULL, 1, &count) == CONVCHAIN_BAD_ARGUMENT);
    CHECK(detector->detect(c, &photo, NULL, &one, -1, &count) == CONVCHAIN_BAD_ARGUMENT);
    CHECK(detector->detect(c, &photo, NULL, &one, 1, NULL) == CONVCHAIN_BAD_ARGUMENT);
    CHECK(detector->classify(c, &photo, NULL, &(convchain_prediction){0}, 1, &count) == CONVCHAIN_CANNOT_CLASSIFY);
    CHECK(detector->run(c, NULL, NULL, NULL) == CONVCHAIN_BAD_ARGUMENT);

    const convchain_photo bad_photos[] = {
        {NULL, 1, 1, 0, 0},   {pixels, 0, 1, 0, 0},  {pixels, 1, -1, 0, 0},        {pixels, 2, 2, 5, 0},
        {pixels, 1, 1, 0, 5}, {pixels, 1, 1, 0, -1}, {pixels, INT32_MAX, 1, 0, 0}, {pixels, 2, 2, -7, CONVCHAIN_RGBA},
    };
    for (size_t n = 0; n < sizeof bad_photos / sizeof *bad_photos; n++)
        CHECK(detector->detect(c, &bad_photos[n], NULL, &one, 1, &count) == CONVCHAIN_BAD_PHOTO && count == 0);
    const struct {
        convchain_options options;
        convchain_status status;
    } tries[] = {
        {{0, 0, 0, 0, 0, 0}, CONVCHAIN_BAD_THRESHOLD},
        {{NAN, 0, 1, 0, 0, 0}, CONVCHAIN_BAD_THRESHOLD},
        {{0, 45, 1, 0, 0, 0}, CONVCHAIN_BAD_THRESHOLD},
        {{0, 0, 1, 3, 0, 0}, CONVCHAIN_BAD_ARGUMENT},
        {{0, 0, 1, 0, 320, 320}, CONVCHAIN_BAD_SIZE},
        {{0, 0, 1, 0, -160, 160}, CONVCHAIN_BAD_SIZE},
        {{0, 0, 9, CONVCHAIN_LETTERBOX, 160, 160}, CONVCHAIN_OK},
    };
    for (size_t n = 0; n < sizeof tries / sizeof *tries; n++) {
        CHECK(detector->detect(c, &photo, &tries[n].options, &one, 1, &count) == tries[n].status);
        CHECK(count == (tries[n].status == CONVCHAIN_OK));
    }
    detector->close(c);
}

static void sizes_may_change(void) {
    const convchain_model *model = classifier->describe();
    CHECK(model->size_count == 2 && strcmp(model->size_names[0], "height") == 0 && model->default_sizes[1] == 8);
    CHECK(model->inputs->rank == 4 && model->inputs->shape[1] == 3 && model->inputs->shape[2] == -1);
    CHECK(strcmp(model->outputs->dtype, "float32") == 0 && strncmp(model->metadata, "{\"format_version\"", 17) == 0);
    CHECK(model->name_count == CLASSES && strcmp(model->names[0], "convchain-metadata:{}") == 0);
    CHECK(strcmp(model->names[1], "\"};*/ \\ ?\?/ \xe7\x8c\xab") == 0);

    convchain_context *c;
    CHECK(classifier->open(2, &c) == CONVCHAIN_OK);
    for (int side = 5; side < 500; side *= 9) {
        int64_t sizes[] = {side, side + 1}, shape[4];
        CHECK(classifier->shape(model->inputs, sizes, shape) == CONVCHAIN_OK && shape[2] == side &&
              shape[3] == side + 1);
        size_t bytes = sizeof(float) * 3 * side * (side + 1);
        float scores[CLASSES];
        convchain_buffer input = {malloc(bytes), bytes}, output = {scores, sizeof scores};
        convchain_options options = {.width = side + 1, .height = side};
        CHECK(classifier->prepare(c, &photo, &options, &input) == CONVCHAIN_OK);
        CHECK(classifier->run(c, sizes, &input, &output) == CONVCHAIN_OK);

        convchain_prediction best[CLASSES + 1];
        int count;
        CHECK(classifier->classify(c, &photo, &options, best, CLASSES + 1, &count) == CONVCHAIN_OK && count == CLASSES);
        for (int n = 0; n < count; n++)
            CHECK(best[n].class_id == CLASSES - 1 - n && best[n].score == scores[best[n].class_id]);

        input.bytes--;
        CHECK(classifier->prepare(c, &photo, &options, &input) == CONVCHAIN_BAD_BUFFER);
        CHECK(classifier->run(c, sizes, &input, &output) == CONVCHAIN_BAD_BUFFER);
        const int64_t bad_sizes[][2] = {{0, 8}, {-8, -8}, {INT64_MAX, 2}, {1LL << 32, 1LL << 32}};
        for (int n = 0; n < 4; n++) CHECK(classifier->run(c, bad_sizes[n], &input, &output) == CONVCHAIN_BAD_SIZE);
        free(input.data);
    }
    CHECK(classifier->shape(detector->describe()->inputs, NULL, (int64_t[4]){0}) == CONVCHAIN_BAD_ARGUMENT);
    CHECK(classifier->detect(c, &photo, NULL, *found, 1, &(int){0}) == CONVCHAIN_CANNOT_DETECT);
    classifier->close(c);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    for (size_t n = 0; n < sizeof pixels; n++) pixels[n] = (uint8_t)(n * n);
    detector = load(argv[1]);
    classifier = load(argv[2]);
    contexts_are_independent();
    mistakes_give_their_codes();
    sizes_may_change();
    return 0;
}
