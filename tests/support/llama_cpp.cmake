# Included in llama.cpp's build. Its Python package forces a library on that it never loads, and that doubles the time.
set(LLAMA_BUILD_COMMON OFF)
