# Included in llama.cpp's build. Its Python package forces a library on that it never loads, and that doubles the time.
set(LLAMA_BUILD_COMMON OFF)
# The rest is built quickly, but the tests wait for this arithmetic.
if(PROJECT_NAME STREQUAL "ggml")
  set(CMAKE_CXX_FLAGS_RELEASE -O2)
endif()
