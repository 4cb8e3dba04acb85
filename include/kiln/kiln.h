/* Kiln's C API, exported by the plugin library. Strings are UTF-8. Every function may be called from any thread. */
#ifndef KILN_KILN_H
#define KILN_KILN_H

#include <stddef.h> /* NOLINT(modernize-deprecated-headers) */
#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#if defined(_WIN32) && defined(KILN_BUILDING_LIBRARY)
#define KILN_API __declspec(dllexport)
#elif defined(_WIN32)
#define KILN_API __declspec(dllimport)
#else
#define KILN_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". */
KILN_API const char* kiln_version(void);

/* NULL if Kiln can use a GPU, otherwise one sentence that says why not. Loads the driver, but creates no context. */
KILN_API const char* kiln_unavailable_reason(void);

/* Every provider option, as Markdown tables. */
KILN_API const char* kiln_options_reference(void);

/* Where ONNX Runtime gets the output types of `trt` operators from. It refuses a file that leaves out a type that is to
 * be declared, or declares another than one that is inferred. */
typedef enum KilnTrtTypes {
  KILN_TRT_TYPES_USUAL,    /* declared where Model Optimizer declares them, and inferred elsewhere */
  KILN_TRT_TYPES_INFERRED, /* for a file that declares none */
  KILN_TRT_TYPES_DECLARED  /* for a file that declares all, even wrongly */
} KilnTrtTypes;

/* Holds for the ONNX Runtime sessions that the calling thread creates from now on. */
KILN_API void kiln_set_trt_types(KilnTrtTypes types);

/* The functions below act on the live sessions whose provider option `kiln_tag` equals `tag`, or on all of them if
 * `tag` is NULL. */

/* Writes a JSON array with one object of statistics for each partition. Like snprintf, it writes at most `size` bytes,
 * the terminator included, and returns the length of the whole text. It returns 0 on failure. */
KILN_API size_t kiln_statistics(const char* tag, char* buffer, size_t size);

/* Waits until no compiling or tuning is under way or waiting: for at most `timeout_ms`, without limit if that is
 * negative, and not at all if it is 0. Returns 1 if that state was reached, 0 if not, and -1 on failure. */
KILN_API int kiln_wait_until_settled(const char* tag, int64_t timeout_ms);

/* Gives back the activation memory of every run that is not in progress. Returns 0, or -1 on failure. */
KILN_API int kiln_trim(const char* tag);

/* Why the calling thread's latest failed call failed. Valid until its next failure. */
KILN_API const char* kiln_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
