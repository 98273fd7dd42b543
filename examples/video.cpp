// Detects in each frame of a video or a camera. It loads the module at run time, as a program with several must.
//
//     convchain darknet models/shapes/shapes.cfg -o shapes.so && convchain header
//     c++ -O2 -I. -I/usr/include/opencv4 examples/video.cpp -lopencv_core -lopencv_videoio -ldl -o video
//     ./video ./shapes.so street.mp4
#include <dlfcn.h>

#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include <opencv2/videoio.hpp>

#include "convchain.h"

static int fail(const char *message) {
    std::fprintf(stderr, "%s\n", message);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 3) return fail("Usage: video ./MODULE.so VIDEO, where /dev/video0 is a camera");
    void *library = dlopen(argv[1], RTLD_NOW);
    const auto *module =
        static_cast<const convchain_interface *>(library ? dlsym(library, "convchain_functions") : nullptr);
    if (!module) return fail(dlerror());
    if (module->version() < CONVCHAIN_VERSION) return fail("The module is older than the header. Convert it again.");

    convchain_context *opened = nullptr;
    if (auto status = module->open(0, &opened)) return fail(module->message(status));
    std::unique_ptr<convchain_context, decltype(module->close)> context(opened, module->close);

    const convchain_model &model = *module->describe();
    std::vector<convchain_detection> found(model.options.max_det);
    cv::VideoCapture video(argv[2]);
    if (!video.isOpened()) return fail("OpenCV cannot open the video.");

    cv::Mat frame;
    for (int number = 0; video.read(frame); number++) {
        int format = frame.channels() == 1 ? CONVCHAIN_GREY : frame.channels() == 4 ? CONVCHAIN_BGRA : CONVCHAIN_BGR;
        convchain_photo photo{frame.data, frame.cols, frame.rows, static_cast<int64_t>(frame.step[0]), format};
        int count = 0;
        if (auto status = module->detect(context.get(), &photo, nullptr, found.data(), model.options.max_det, &count))
            return fail(module->message(status));
        for (int n = 0; n < count; n++) {
            const convchain_detection &x = found[n];
            bool is_named = x.class_id >= 0 && x.class_id < model.name_count;
            std::string label = is_named ? model.names[x.class_id] : std::to_string(x.class_id);
            std::printf("%d: %s %.4f at [%.2f, %.2f, %.2f, %.2f]\n", number, label.c_str(), x.score, x.left, x.top,
                        x.right, x.bottom);
        }
    }
}
