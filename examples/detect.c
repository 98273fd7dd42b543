/* From a photo to boxes, with no Python and no TVM.
 *
 *     convchain darknet models/shapes/shapes.cfg -o shapes.so && convchain header
 *     cc -O2 -I. examples/detect.c ./shapes.so -lm -o detect
 *     ./detect models/shapes/sample.png
 *
 * It reads JPEG, PNG and more where stb_image.h is installed (Debian's libstb-dev), and otherwise only binary PPM.
 */
#include <stdio.h>
#include <stdlib.h>

#include "convchain.h"

enum { CAPACITY = 300 };

#if __has_include(<stb/stb_image.h>) && !defined ONLY_PPM
#define STB_IMAGE_IMPLEMENTATION
#include <stb/stb_image.h>

static uint8_t *read_rgb(FILE *file, int *width, int *height) {
    return stbi_load_from_file(file, width, height, NULL, 3);
}
#else
static uint8_t *read_rgb(FILE *file, int *width, int *height) {
    int brightest;
    if (fscanf(file, "P6 %5d %5d %5d%*c", width, height, &brightest) != 3 || brightest != 255) return NULL;
    uint8_t *pixels = *width > 0 && *height > 0 ? calloc(*height, (size_t)*width * 3) : NULL;
    if (pixels && fread(pixels, (size_t)*width * 3, *height, file) == (size_t)*height) return pixels;
    free(pixels);
    return NULL;
}
#endif

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "Usage: %s PHOTO\n", argv[0]);
        return 2;
    }
    int width, height;
    FILE *file = fopen(argv[1], "rb");
    uint8_t *pixels = file ? read_rgb(file, &width, &height) : NULL;
    if (file) fclose(file);
    if (!pixels) {
        fprintf(stderr, "Cannot read %s. Without stb_image.h it must be a PPM file with no comment.\n", argv[1]);
        return 1;
    }

    convchain_photo photo = {.pixels = pixels, .width = width, .height = height, .format = CONVCHAIN_RGB};
    convchain_detection found[CAPACITY];
    int count = 0;
    convchain_context *context;
    convchain_status status = convchain_open(0, &context);
    if (!status) status = convchain_detect(context, &photo, NULL, found, CAPACITY, &count);
    if (status) fprintf(stderr, "%s\n", convchain_message(status));

    const convchain_model *model = convchain_describe();
    for (const convchain_detection *x = found; x < found + count; x++) {
        if (x->class_id >= 0 && x->class_id < model->name_count)
            printf("%s", model->names[x->class_id]);
        else
            printf("%d", x->class_id);
        printf(" %.4f at [%.2f, %.2f, %.2f, %.2f]\n", x->score, x->left, x->top, x->right, x->bottom);
    }
    convchain_close(context);
    free(pixels);
    return status ? 1 : 0;
}
