/* The C interface of a CPU module that convchain compiled. `convchain header` writes this file.
 *
 * Link with the module, or load it with dlopen: see `convchain_interface`. No function prints or ends the process.
 * One that returns a status gives CONVCHAIN_OK or an error, which `convchain_message` explains.
 */
#ifndef CONVCHAIN_H
#define CONVCHAIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add functions and codes. So a program works with any module of its version or above. */
#define CONVCHAIN_VERSION 1

typedef enum convchain_status {
    CONVCHAIN_OK = 0,
    CONVCHAIN_BAD_ARGUMENT = 1, /* a null pointer, or a count or index that is out of range */
    CONVCHAIN_WRONG_PROCESSOR = 2,
    CONVCHAIN_OUT_OF_MEMORY = 3,
    CONVCHAIN_BUSY = 4, /* another thread is using this context */
    CONVCHAIN_BAD_SIZE = 5,
    CONVCHAIN_BAD_BUFFER = 6,
    CONVCHAIN_BAD_PHOTO = 7,
    CONVCHAIN_BAD_THRESHOLD = 8,
    CONVCHAIN_CANNOT_PREPARE = 9, /* the module cannot make its input from a photo */
    CONVCHAIN_CANNOT_DETECT = 10,
    CONVCHAIN_CANNOT_CLASSIFY = 11
} convchain_status;

typedef enum convchain_format {
    CONVCHAIN_RGB = 0,
    CONVCHAIN_BGR = 1,
    CONVCHAIN_RGBA = 2, /* only a model of four channels reads the alpha */
    CONVCHAIN_BGRA = 3,
    CONVCHAIN_GREY = 4
} convchain_format;

typedef enum convchain_fit { CONVCHAIN_AS_RECORDED = 0, CONVCHAIN_STRETCH = 1, CONVCHAIN_LETTERBOX = 2 } convchain_fit;

/* 8 bits for each channel. */
typedef struct convchain_photo {
    const uint8_t *pixels; /* the top left one */
    int32_t width, height; /* from 1 to 2^24 */
    int64_t stride;        /* bytes from one row to the next, negative if they lie bottom up; 0 if they have no gaps */
    int32_t format;        /* a convchain_format */
} convchain_photo;

/* Start from a copy of `convchain_describe()->options`. A null pointer stands for those. */
typedef struct convchain_options {
    float conf;            /* a detection's score must exceed this */
    float iou;             /* a box removes worse ones of its class that overlap it by more */
    int32_t max_det;       /* the most detections in a photo */
    int32_t fit;           /* a convchain_fit */
    int32_t width, height; /* of the network's input, if it is dynamic; 0 for the model's own */
} convchain_options;

typedef struct convchain_detection {
    float left, top, right, bottom; /* in the photo's pixels, not clipped */
    float score;
    int32_t class_id;
} convchain_detection;

typedef struct convchain_prediction {
    float score;
    int32_t class_id;
} convchain_prediction;

typedef struct convchain_tensor {
    const char *name;
    const char *dtype; /* NumPy's name, such as "float32" */
    int32_t item_size; /* in bytes */
    int32_t rank;
    const int64_t *shape; /* -1 where it depends on the sizes */
} convchain_tensor;

/* A tensor's elements in row-major order, aligned as their type asks. An output may overlap no other buffer. */
typedef struct convchain_buffer {
    void *data;
    size_t bytes; /* at least those of the tensor */
} convchain_buffer;

/* All text is in UTF-8, and lasts while the module is loaded. */
typedef struct convchain_model {
    int32_t input_count, output_count, size_count, name_count;
    const convchain_tensor *inputs, *outputs;
    const char *const *size_names; /* of what is dynamic, such as "batch", "height" and "width" */
    const int64_t *default_sizes;
    const char *const *names; /* of the classes */
    const char *metadata;     /* JSON, with all that the module records */
    convchain_options options;
} convchain_model;

/* Threads and working memory, for one call at a time. Contexts are independent, and share the weights. */
typedef struct convchain_context convchain_context;

/* The module's CONVCHAIN_VERSION. */
int convchain_version(void);

const convchain_model *convchain_describe(void);

/* Never null. */
const char *convchain_message(convchain_status status);

/* `threads` counts the calling one, and is at most 1024. With 0 it is TVM_NUM_THREADS, or else the number of physical
 * cores that the process may use. */
convchain_status convchain_open(int threads, convchain_context **context);

/* Ends its threads and frees its memory. It does nothing with a null pointer, or while a call is using it. */
void convchain_close(convchain_context *context);

/* Finds the objects in a photo, and stores the best `capacity` or fewer, best first. */
convchain_status convchain_detect(convchain_context *context, const convchain_photo *photo,
                                  const convchain_options *options, convchain_detection *found, int capacity,
                                  int *count);

/* Stores a photo's likeliest `capacity` classes or fewer, best first. */
convchain_status convchain_classify(convchain_context *context, const convchain_photo *photo,
                                    const convchain_options *options, convchain_prediction *found, int capacity,
                                    int *count);

/* Turns a photo into one sample of the input, for `convchain_run`. */
convchain_status convchain_prepare(convchain_context *context, const convchain_photo *photo,
                                   const convchain_options *options, const convchain_buffer *sample);

/* Stores the `rank` extents of one of the model's `inputs` or `outputs`. `sizes` has a value for each of `size_names`,
 * and a null pointer stands for `default_sizes`. */
convchain_status convchain_shape(const convchain_tensor *tensor, const int64_t *sizes, int64_t *shape);

/* Runs the network. It takes a buffer for each input and each output, in order. */
convchain_status convchain_run(convchain_context *context, const int64_t *sizes, const convchain_buffer *inputs,
                               const convchain_buffer *outputs);

/* All modules use the same names, so a program with several loads each one, and calls it through this table:
 *
 *     const convchain_interface *faces = dlsym(dlopen("./faces.so", RTLD_NOW), "convchain_functions");
 */
typedef struct convchain_interface {
    int (*version)(void);
    const convchain_model *(*describe)(void);
    const char *(*message)(convchain_status);
    convchain_status (*open)(int, convchain_context **);
    void (*close)(convchain_context *);
    convchain_status (*detect)(convchain_context *, const convchain_photo *, const convchain_options *,
                               convchain_detection *, int, int *);
    convchain_status (*classify)(convchain_context *, const convchain_photo *, const convchain_options *,
                                 convchain_prediction *, int, int *);
    convchain_status (*prepare)(convchain_context *, const convchain_photo *, const convchain_options *,
                                const convchain_buffer *);
    convchain_status (*shape)(const convchain_tensor *, const int64_t *, int64_t *);
    convchain_status (*run)(convchain_context *, const int64_t *, const convchain_buffer *, const convchain_buffer *);
} convchain_interface;

#ifdef __cplusplus
}
#endif
#endif
