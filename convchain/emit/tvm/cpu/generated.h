/* What runtime.c is given for each model. description.py fills this record, with functions that are written in TIR. */
#include <stdbool.h>

#pragma GCC visibility push(default)
#include "convchain.h"
#pragma GCC visibility pop

/* Takes a layer's name as JSON, and its result. `layout` is the shape, and then the strides in elements. */
typedef void convchain_viewer(const char *layer, const char *dtype, const void *data, int rank, const int64_t *layout);

typedef struct convchain_program {
    convchain_model model;
    const char *labels; /* of the kernels, as JSON */
    const void *weights;
    int64_t scratch_bytes; /* for each thread */
    int extent_count;      /* of all inputs and outputs */
    bool has_nms;          /* so that the limits below hold */
    convchain_options limits;
    const char *messages[CONVCHAIN_CANNOT_CLASSIFY + 1]; /* those that depend on the model */
    bool (*runs_here)(void);

    /* entry.py */
    int (*measure)(const int64_t *sizes, int64_t *extents, int64_t *workspace_bytes);
    int (*network)(convchain_context *context, const int64_t *sizes, const convchain_buffer *inputs,
                   const convchain_buffer *outputs, const void *weights, void *workspace, int64_t is_traced);
    int (*kernel)(int64_t number, const int64_t *arguments, void *scratch, int64_t phase, int64_t piece, int64_t pieces,
                  int64_t threads);

    /* photos.py and findings.py. They are null where the model cannot do that. */
    int (*measure_photo)(const int64_t *photo, int64_t fit, int64_t width, int64_t height, int64_t *sizes,
                         int64_t *scratch_bytes);
    int (*fit)(const int64_t *sizes, const int64_t *photo, int64_t fit, const void *weights, void *scratch,
               void *sample, void *image_info, float *placement);
    int (*detect)(const int64_t *sizes, const convchain_buffer *outputs, const float *placement, float conf, float iou,
                  void *scratch, int *count, void *found);
    int (*classify)(const convchain_buffer *outputs, const void *weights, void *scratch, int *count, void *found);
    int64_t channels; /* of the input */
} convchain_program;

extern const convchain_program convchain_generated;
