# Kiln's dependencies are headers only: ONNX Runtime's, cuda.h, fmt and xxHash.
set(KILN_HEADERS_DIR "" CACHE PATH "Prefix that holds the dependencies' headers")

add_library(kiln_headers INTERFACE)
target_include_directories(kiln_headers SYSTEM INTERFACE
  ${KILN_HEADERS_DIR}/include
  ${KILN_HEADERS_DIR}/include/onnxruntime/core/session
  ${KILN_HEADERS_DIR}/targets/x86_64-linux/include)
